from tools.runs import main

main()
