import os
import sys

if __name__ == "__main__":
    words = sys.argv[1:]
    words[words.index("--output_dir") + 1] += "/" + os.environ.get(
        "RANK", os.environ.get("RANK_ID", "scheduler")
    )
    os.execv(sys.executable, [sys.executable, *words])
