PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-install lint format proto schema bench

# The whole job on a local OpenSearch. Pass options with ARGS="--data FOLDER --serve".
demo: $(VENV)/.base
	$(BIN)/rerank demo $(ARGS)

test: lint
	$(BIN)/python -m rerank_cli.local.plugin_build
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-install:
	PYTHON=$(PYTHON) .ci/installed

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python -m rerank_cli.local.plugin_build --format

proto: $(VENV)/.dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=. --pyi_out=. --grpc_python_out=. \
		proto/rerank_server/api/v1/rerank.proto

schema: $(VENV)/.dev
	$(BIN)/python -c 'from rerank_trainer.setup.writing import config_schema; print(config_schema(), end="")' \
		>plugin_config/rerank.schema.json

# Us beside the peers. DATA names the folder of public sets; without it, only generated data is used.
bench: $(VENV)/.dev $(VENV)/.bench .venv-lleaves/.ready .venv-peers/.ready
	$(BIN)/python -m benchmarks.timing
	$(BIN)/python -m benchmarks.scoring
	$(BIN)/python -m benchmarks.training $(if $(DATA),--data $(DATA))
	$(BIN)/python -m benchmarks.neural_speed
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.serving_stress
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.faults
	$(BIN)/python -m benchmarks.letor_loading
	$(BIN)/python -m benchmarks.click_loading
	$(BIN)/python -m benchmarks.evaluation
	$(BIN)/python -m benchmarks.experiment_speed request
	$(BIN)/python -m benchmarks.experiment_speed report
	$(BIN)/python -m benchmarks.experiment_regret
	$(BIN)/python -m benchmarks.experiment_errors
	$(BIN)/python -m benchmarks.experiment_live
	$(BIN)/python -m benchmarks.replicas
	$(BIN)/python -m benchmarks.replica_costs
	$(BIN)/python -m benchmarks.ray_training speed --trees 12
	$(BIN)/python -m benchmarks.ray_training memory --rows 2000000 --trees 2
	$(BIN)/python -m benchmarks.ray_training kill
	$(BIN)/python -m benchmarks.streaming --cases trial
ifdef DATA
	$(BIN)/python -m benchmarks.quality --data $(DATA)
	$(BIN)/python -m benchmarks.methods --data $(DATA)
	$(BIN)/python -m benchmarks.several_labels --data $(DATA)
	$(BIN)/python -m benchmarks.feature_logging --data $(DATA)
	$(BIN)/python -m benchmarks.click_debiasing --data $(DATA)
	$(BIN)/python -m benchmarks.pipeline_latency --data $(DATA)
	$(BIN)/python -m benchmarks.first_run --data $(DATA)
	$(BIN)/python -m benchmarks.text_speed --data $(DATA) --peers .venv-peers/bin/python
	$(BIN)/python -m benchmarks.text_msrd --data $(DATA)
	$(BIN)/python -m benchmarks.text_scifact --data $(DATA)
endif

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed. Name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	touch $@ $(VENV)/.base

# lleaves needs an older llvmlite than numba does.
.venv-lleaves/.ready:
	$(PYTHON) -m venv .venv-lleaves
	.venv-lleaves/bin/python -m pip install --quiet 'lleaves==1.3.*' 'llvmlite==0.44.*'
	touch $@

# These back ends of sentence-transformers need an older transformers than we do.
.venv-peers/.ready:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet 'sentence-transformers[onnx,openvino]==5.7.*'
	touch $@
