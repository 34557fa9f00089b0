SHELL = bash
PYTHON ?= python3
FLOOR_PYTHON ?= python3.9
FLOOR = .venv-floor
FLOOR_TESTS = tests/settings tests/storage tests/machine/test_{launch,platforms,ranks}.py \
	tests/run/test_{properties,running,starting}.py tests/data/test_mnist.py tests/scripts/test_lenet.py \
	tests/frameworks/test_{solver,way_back}.py
CORE_TESTS = tests/settings tests/data tests/project/test_architecture.py tests/storage/test_{inputs,storage}.py \
	tests/run/test_{best_epoch,boundaries,exactness,rehearsal,restarting,rollback,running,starting,users_files}.py
TRANSFORMERS_4 = .venv/transformers-4
LIBRARIES = .venv/libraries
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core, and the packages' own tests too. Like pip, ignore files that do not compile.
COMPILE = PYTHONWARNINGS=ignore $(BIN)/python -m compileall -qq -j 0 -x 'site-packages/.*/tests/' .venv/lib || true
# The tests need only torchvision's transforms. Later releases do not import beside a CPU-only PyTorch.
TORCHVISION = torchvision==0.16.2

.PHONY: demo test test-core test-long test-campaigns test-floor test-transformers-4 test-libraries test-slurm \
	test-two-machines lint

demo: .venv/.demo  ## train LeNet on the built-in sample
	$(BIN)/python train_lenet_ms.py

test: lint  ## all but the long tests and the campaigns
	$(BIN)/python -m pytest --numprocesses 2 -ra -m 'not long and not campaign'

test-core: .venv/.dev  ## for daily work: settings, data, storage and the run itself
	$(BIN)/python -m pytest --numprocesses 2 -ra -m 'not long and not campaign' $(CORE_TESTS)

test-long: .venv/.dev  ## the slowest runs with kills, several ranks or mixed precision
	$(BIN)/python -m pytest --numprocesses 2 -ra -m 'long and not campaign'

test-campaigns: .venv/.dev  ## whole examples under random kills, which CI has no time for
	$(BIN)/python -m pytest --numprocesses 2 -ra -m campaign

test-floor: $(FLOOR)/.ready  ## the core, LeNet and the Solver, on the oldest versions that we claim
	$(FLOOR)/bin/python -m compileall -q *.py common tasks tools examples
	$(FLOOR)/bin/python -m pytest --numprocesses 2 -ra $(FLOOR_TESTS) \
		tests/project/test_install.py::test_a_bare_copy_with_only_mindspore

test-transformers-4: .venv/.dev $(TRANSFORMERS_4)/.ready  ## Trainer and accelerate, on the last releases for Python 3.9
	USE_TF=0 PYTHONPATH=$(CURDIR)/$(TRANSFORMERS_4) $(BIN)/python -m pytest --numprocesses 2 -ra \
		-p no:huggingface_hub -m 'not campaign' tests/frameworks/test_{huggingface,other_trainers,peft}.py

test-libraries: .venv/.dev $(LIBRARIES)/.ready  ## programs on TRL, diffusers and others, under kills
	PYTHONPATH=$(CURDIR)/$(LIBRARIES) $(BIN)/python -m pytest --numprocesses 2 -ra tests/frameworks/test_libraries.py

test-slurm: .venv/.dev  ## as root: a job that a real Slurm pre-empts
	$(BIN)/python -m pytest -ra tests/machine/test_slurm.py

test-two-machines: .venv/.dev  ## as root: nodes in network namespaces that die, freeze and are cut off
	$(BIN)/python -m pytest -ra tests/machine/test_two_machines.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if (3, 9) <= sys.version_info < (3, 13) else "MindSpore needs Python 3.9 to 3.12: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[mindspore]'
	$(COMPILE)
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(BIN)/python -c 'import torchvision' 2>/dev/null || $(INSTALL) --no-deps $(TORCHVISION)
	$(INSTALL) --no-deps timm  # the timm extra would replace that torchvision
	$(COMPILE)
	touch $@ .venv/.demo

$(TRANSFORMERS_4)/.ready: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $(TRANSFORMERS_4) \
		transformers==4.57.6 accelerate==1.10.1 peft==0.17.1 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@

$(LIBRARIES)/.ready: constraints-libraries.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(LIBRARIES) --requirement $<
	touch $@

$(FLOOR)/.ready: pyproject.toml constraints-floor.txt
	$(FLOOR_PYTHON) -m venv $(FLOOR)
	$(FLOOR)/bin/python -m pip install --quiet --constraint constraints-floor.txt --editable '.[mindspore,s3]' torch \
		c2net 'moto[s3]' flask flask-cors pytest pytest-xdist jieba regex
	touch $@
