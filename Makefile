# `make help` lists the targets and variables. This file runs experiments.mk for each dataset and seed, and joins the
# runs' tables.

DATASETS ?= synthetic#: presets, synthetic, or your own files
MODEL ?= bert4rec#: bert4rec, sasrec or a plugin's; several give a run each
PROFILE ?= fast#: fast, or paper for the published hyperparameters
SEED ?= 0#: one seed, or several for a row each and their mean
DATA_DIR ?= downloads#: where presets are found, or downloaded to
OUT ?= out#: where tables, figures and models go
PREPARE_FLAGS ?=#: further flags for data.py prepare
TRAIN_FLAGS ?=#: further flags for train.py
ATTACK_FLAGS ?=#: further flags for the attacks that train
SWEEP ?=#: a run for each word, which has further flags for train.py, as in --lr=0.003 --lr=0.01,--dropout=0.1
PLUGINS ?=#: your own files that register models, schemes and attacks
DRY_RUN ?=#: 1 to list what the goals would make, and why, without running anything
LENGTHS ?= 2 5 10 20#: watermark lengths in Tables 3, 5 and 6
RATIOS ?= 1 5 10 20#: fine-tuning sizes in Table 6, in percent of the users
WDRS ?= 0.01 0.1 0.5 1 2#: Figure 3's sweep
MS ?= 10 50 100 500 1000#: Figure 4's sweep
TABLE7_KEYS ?= 10#: watermarks of each oracle and range in Table 7
TABLES ?= table1 table2 table3 table4 table5 table6 table7#: the tables in compare.csv
JOBS ?=#: parallel jobs; by default four for each GPU, or else one for each core
LAUNCH ?=#: a prefix for each job, such as srun -n1 -N1 --exact --gpus=1, to spread the JOBS over a cluster
PYTHON ?= .venv/bin/python#: an existing environment's Python; by default make creates .venv

LONGER ?= 1 4 16#: the students' budgets in survival.csv, in multiples of the profile's
GRO_LONGER ?= 4#: the budget in gro.csv, in multiples of the oracle's
MARKS ?=#: the schemes in robustness.csv and cost.csv, of paper, spread and grain; by default all
ATTACKS ?=#: the attacks in robustness.csv; by default all that robustness.mk defines
INNOCENTS ?= oracle oracle-1 oracle-across own#: the unmarked models in robustness.csv, or empty for none
AUDIT_KEYS ?= 10000#: fresh keys of each scheme in audit.csv
PEER ?= .peer/bin/python#: for bench, a Python with RecTools, or empty for none; by default make creates .peer
LOG ?=#: for protect, your interaction log
CONTINUE ?=#: for protect, 1 to start from the last release's unmarked model
NAME =#: for protect, the name of the series of releases; by default the log's file name
KEY ?=#: for protect, release N's key is this name with .grain-N before its .key; by default keys/NAME.key

export MODEL PROFILE DATA_DIR PREPARE_FLAGS TRAIN_FLAGS ATTACK_FLAGS LENGTHS RATIOS WDRS MS TABLE7_KEYS LAUNCH PYTHON
export PLUGINS LONGER GRO_LONGER MARKS ATTACKS INNOCENTS AUDIT_KEYS

## all          the paper's tables and figures, and compare; ends by printing Table 2
## table1 ... table7, figure2 ... figure4     one of them, under OUT
## compare      our figures beside the paper's
## demo         one small pipeline on synthetic data
## curves       the loss and validation scores of each run's oracle and watermarked model, as one figure
## students     how well distillation copies an unmarked, a GRO and a watermarked model
## survival     how much of the watermark a student keeps, by how long it trains
## gro          whether GRO, trained long from scratch, weakens a student
## robustness   every attack against every scheme
## cost         each scheme's cost in utility against an unmarked control; give several seeds
## tracing      which of 20 licensees leaked
## audit        false accusations among fresh keys
## protect      from LOG to a model to ship, its keys, and its cost
## test         the tests
## bench        time and memory of every stage; BENCH_FLAGS=--help for its options
## clean        remove the experiments under OUT; never a key or a protected model

PAPER_TARGETS = table1 table2 table3 table4 table5 table6 table7 figure2 figure3 figure4
OTHER_TARGETS = demo students survival gro robustness tracing audit cost
TABLE_TARGETS = $(PAPER_TARGETS) $(OTHER_TARGETS) compare
AVERAGED_TARGETS = $(PAPER_TARGETS) students survival gro robustness
FIGURE_TARGETS = figure2 figure3 figure4 robustness
.PHONY: help all curves protect test bench clean runs outputs move-earlier-tables $(TABLE_TARGETS)

shell_quote = '$(subst ','\'',$1)'
ENVIRONMENT = $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)
WITH_LOCK = exec $(PYTHON) -m aowkit.jobs lock $(OUT) --

# Make would split OUT at a space, and the shell would expand the rest, so that files elsewhere would be removed.
ifneq ($(words $(OUT))$(shell printf %s $(call shell_quote,$(OUT)) | LC_ALL=C tr -d 'A-Za-z0-9/._+,@\200-\377-'),1)
$(error OUT must name one directory, using only letters, digits and / . _ + , @ -)
endif
ifneq ($(shell printf '%s\n' $(foreach seed,$(SEED),$(call shell_quote,$(seed))) | grep -cvE '^[0-9]{1,12}$$'),0)
$(error each SEED must be a whole number of at most 12 digits)
endif

help:
	@echo 'Targets'
	@sed -n 's/^## /  /p' Makefile
	@echo 'Variables'
	@sed -n 's/^\([A-Z_0-9]*\) ?*= *\(.*\)#: \(.*\)/  \1: \3 [\2]/p' Makefile | sed 's/ \[\]$$//'

IS_DRY_RUN = $(filter-out 0 no false,$(DRY_RUN))
unless_dry_run = $(if $(IS_DRY_RUN),true,$1)
all: runs
	@$(call unless_dry_run,$(PYTHON) -m aowkit.tables $(OUT)/table2.csv)
$(TABLE_TARGETS): runs
	@$(call unless_dry_run,$(PYTHON) -m aowkit.tables $(OUT)/$@.csv)
curves: runs
	@$(call unless_dry_run,echo wrote $(OUT)/curves.png)
ifneq ($(and $(IS_DRY_RUN),$(filter protect clean bench,$(MAKECMDGOALS))),)
$(error DRY_RUN applies only to tables and figures)
endif

protect: $(ENVIRONMENT)
	$(if $(LOG),,$(error name your interaction log: make protect LOG=file))
	@exec $(PYTHON) protect.py $(call shell_quote,$(LOG)) --out $(OUT) $(if $(KEY),--key $(call shell_quote,$(KEY))) \
		$(if $(NAME),--name $(call shell_quote,$(NAME))) $(if $(filter-out 0 no false,$(CONTINUE)),--continue) \
		$(PLUGINS:%=--plugin %) $(PREPARE_FLAGS) --model $(MODEL) --profile $(PROFILE) --seed $(firstword $(SEED)) $(TRAIN_FLAGS)

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

bench: $(ENVIRONMENT) $(if $(filter .peer/bin/python,$(PEER)),.peer/installed)
	PYTHONPATH=. $(PYTHON) examples/bench.py $(if $(PEER),--rectools $(PEER)) --data-dir $(call shell_quote,$(DATA_DIR)) \
		--out $(OUT)/bench.csv $(BENCH_FLAGS)

result_files = $(wildcard $(foreach name,$1,$(addprefix $(OUT)/$(name),.csv -mean.csv .tex .png .pdf)))
export RESULT_FILES := $(call result_files,$(TABLE_TARGETS) curves)
clean:
	$(if $(wildcard $(OUT)/.lock),$(WITH_LOCK)) rm -rf $(OUT)/runs/*-[0-9]*/*-seed[0-9]*
	@rm -f $(RESULT_FILES) $(OUT)/bench.csv $(call result_files,$(addprefix previous/,$(TABLE_TARGETS) curves))
	@rmdir $(OUT)/runs/*-[0-9]* $(OUT)/runs $(OUT)/previous 2>/dev/null || true

.venv/installed: requirements.txt
	@./install.sh $(@D) $^
.peer/installed: examples/requirements.txt
	@./install.sh $(@D) $^ 3.11

# How many jobs run in parallel. nproc obeys OpenMP's variables, which limit one job's threads.
CORE_COUNT := $(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
LIST_GPUS = nvidia-smi -L | grep ^GPU || amd-smi list | grep ^GPU || rocm-smi --showid | grep -o '^GPU[[][0-9]*' | uniq
VISIBLE_GPUS = $${HIP_VISIBLE_DEVICES-$${CUDA_VISIBLE_DEVICES-$${ROCR_VISIBLE_DEVICES-$$({ $(LIST_GPUS); } 2>/dev/null)}}}
GPU_COUNT := $(shell echo "$(VISIBLE_GPUS)" | tr , '\n' | grep -c '^[^-]' | grep -vx 0)
JOB_COUNT = $(or $(JOBS),$(if $(GPU_COUNT),$(shell expr 4 \* $(GPU_COUNT)),$(CORE_COUNT)))
divide_cores = $(shell echo $$(( $(CORE_COUNT) > $1 ? $(CORE_COUNT) / $1 : 1 )))

# One inner make builds what all the goals need. Downloads come first, so that a cluster's nodes need no network.
GOALS = $(patsubst all,table2 $(PAPER_TARGETS) compare,$(MAKECMDGOALS))
REQUIRED_TABLES = $(filter $(PAPER_TARGETS) $(OTHER_TARGETS),$(patsubst compare,$(TABLES),$(GOALS)))
runs: $(ENVIRONMENT) $(filter clean,$(MAKECMDGOALS))
ifeq ($(IS_DRY_RUN),)
	@$(PYTHON) data.py locate --download --data-dir $(call shell_quote,$(DATA_DIR)) \
		$(foreach source,$(DATASETS),$(call shell_quote,$(source))) > /dev/null
	@export JOB_COUNTER_FILE=$(OUT)/.job-counter JOB_TOTAL=$$($(MAKE) -n $(INNER_FLAGS) $(RUNS) | grep -c 'aowkit.jobs make'); \
		$(WITH_LOCK) $(MAKE) $(INNER_FLAGS) outputs
else
	@export JOB_PLAN_FILE=$$(mktemp); trap 'rm $$JOB_PLAN_FILE' EXIT; $(MAKE) $(INNER_FLAGS) $(RUNS) \
		&& echo "$$(wc -l < $$JOB_PLAN_FILE) jobs would run"
endif
INNER_FLAGS = --no-print-directory --silent -j$(JOB_COUNT) GOALS='$(GOALS)'
outputs: $(if $(filter curves,$(GOALS)),$(OUT)/curves.png)
outputs: $(patsubst %,$(OUT)/%.csv,$(REQUIRED_TABLES) $(filter compare,$(GOALS)))
outputs: $(patsubst %,$(OUT)/%.tex,$(filter $(AVERAGED_TARGETS),$(REQUIRED_TABLES)))
outputs: $(patsubst %,$(OUT)/%.png,$(filter $(FIGURE_TARGETS),$(REQUIRED_TABLES)))

# The goals' earlier tables go to OUT/previous first, so that none of them outlasts a failed job.
EARLIER_TABLES := $(call result_files,$(REQUIRED_TABLES) $(filter compare curves,$(GOALS)))
move-earlier-tables:
	@$(call unless_dry_run,rm -f $(OUT)/.job-counter)
	@$(call unless_dry_run,$(if $(EARLIER_TABLES),mkdir -p $(OUT)/previous && mv $(EARLIER_TABLES) $(OUT)/previous))

# A run is a directory for one dataset, one seed and one set of flags. The checksum separates texts that sanitize alike.
sanitize = $(shell printf %s $(call shell_quote,$1) | LC_ALL=C tr -c 'A-Za-z0-9._-' _ | tail -c 40 | sed 's/^[._]*//')
directory_name = $(call sanitize,$1)-$(firstword $(shell printf '%s\n' $(call shell_quote,$1) | cksum))
flags_suffix = $(if $(strip $1),-$(call directory_name,$(strip $1)))
COMMA = ,
# $(call run_train_flags,SWEEP_INDEX)
run_train_flags = $(strip $(TRAIN_FLAGS) $(subst $(COMMA), ,$(word $1,$(SWEEP))))
export ATTACK_SUBDIRECTORY := $(if $(strip $(ATTACK_FLAGS)),/attacks$(call flags_suffix,$(ATTACK_FLAGS)))
run_directory = $(OUT)/runs/$(call directory_name,$(word $1,$(DATASETS)))/$4-$(PROFILE)-seed$2$(call \
	flags_suffix,$(PREPARE_FLAGS) $(call run_train_flags,$3))

# $(call add_run,DIRECTORY,DATASET_INDEX,SEED,SWEEP_INDEX,MODEL)
define add_run
RUNS += $1
$1: move-earlier-tables
	@exec $$(MAKE) --always-make -f experiments.mk $$(REQUIRED_TABLES) $$(filter curves,$$(GOALS)) RUN=$1 SEED=$3 \
		MODEL=$5 TRAIN_FLAGS=$$(call shell_quote,$$(call run_train_flags,$4)) \
		SOURCE=$$(call shell_quote,$$(word $2,$$(DATASETS)))
endef
SWEEP_INDICES := $(if $(SWEEP),$(shell seq $(words $(SWEEP))),1)
$(foreach index,$(shell seq $(words $(DATASETS))),$(foreach model,$(MODEL),$(foreach sweep,$(SWEEP_INDICES),$(foreach seed,$(SEED),\
	$(eval $(call add_run,$(call run_directory,$(index),$(seed),$(sweep),$(model)),$(index),$(seed),$(sweep),$(model)))))))
ifneq ($(words $(RUNS)),$(words $(sort $(RUNS))))
$(error DATASETS, MODEL, SEED and SWEEP must name each value once)
endif
.PHONY: $(RUNS)
export THREADS := $(call divide_cores,$(JOB_COUNT))
export ORACLE_THREADS := $(call divide_cores,$(words $(RUNS)))

$(OUT)/%.csv: $(RUNS)
	@$(PYTHON) -m aowkit.tables $(RUNS:=$(ATTACK_SUBDIRECTORY)/$*.csv) --out $@ \
		$(if $(filter $*,$(AVERAGED_TARGETS)),--summarise) $(if $(filter $*,cost),--cost)
$(OUT)/curves.png: $(RUNS)
	@$(PYTHON) -m aowkit.curves $(RUNS:=/oracle.pt) $(RUNS:=/cold-5.pt) --out $@
$(OUT)/compare.csv: $(TABLES:%=$(OUT)/%.csv)
	@$(PYTHON) -m aowkit.tables $^ --beside published --out $@
$(OUT)/%.tex: $(OUT)/%.csv
	@$(PYTHON) -m aowkit.latex $(OUT)/$*-mean.csv --out $@
$(OUT)/%.png: $(OUT)/%.csv
	@$(PYTHON) -m aowkit.figures $< --out $@
