# The paper's experiments on one dataset with one seed. The Makefile runs this file once for each, in the directory RUN.
#
#   data.npz -> oracle.pt -> cold-5.key -> cold-5.pt -> cold-5+distill.pt -> table2.csv
#
# A watermark is named START-LENGTH, and an attacked model VICTIM+ATTACK.

MAKEFLAGS += --no-builtin-rules
.SECONDEXPANSION:

DATA = $(RUN)/data.npz
ORACLE = $(RUN)/oracle.pt
# What depends on ATTACK_FLAGS has its own directory, so that other attack flags reuse the same victims.
ATTACK_RUN = $(RUN)$(ATTACK_SUBDIRECTORY)
checkpoints = $(foreach name,$1,$(if $(findstring +,$(name))$(filter own,$(name)),$(ATTACK_RUN),$(RUN))/$(name).pt)
two_digits = $(if $(filter $1,1 2 3 4 5 6 7 8 9),0)$1
stem_field = $(word $1,$(subst -, ,$*))
shell_quote = '$(subst ','\'',$1)'

# JOB runs a script, unless its arguments, its input files and the code that it used are as they were last time.
JOB = $(if $(LAUNCH),,OMP_NUM_THREADS=$(THREADS)) exec $(PYTHON) -m aowkit.jobs make $@ $(EXTRA_INPUTS) \
	$(if $(filter $(DATA),$@),,$(PLUGINS:%=--plugin=%)) --
RUN_FLAGS = --model $(MODEL) --profile $(PROFILE) --seed $(SEED)
TRAIN = $(JOB) train.py --data $(DATA) $(RUN_FLAGS) $(TRAIN_FLAGS) --skip-unused --out $@
TRAIN_WATERMARKED = $(TRAIN) --oracle $(ORACLE) --watermark $<
GENERATE_KEY = $(JOB) aow.py generate --oracle $(ORACLE) --shrink-m --force --out $@
VICTIM_FLAGS = --victim $< --seed $(SEED) --out $@
ATTACKER_FLAGS = --profile $(PROFILE) --skip-unused $(ATTACK_FLAGS)
REPORT_FLAGS = --data $(DATA) --out $@ $(RUN_FLAGS) --prepare-flags=$(call shell_quote,$(strip $(PREPARE_FLAGS))) \
	--train-flags=$(call shell_quote,$(strip $(TRAIN_FLAGS))) --attack-flags=$(call shell_quote,$(strip $(ATTACK_FLAGS)))

# Section 4.1: the data, and the oracles.
SOURCE_FLAGS = $(call shell_quote,$(SOURCE)) --data-dir $(call shell_quote,$(DATA_DIR))
$(DATA): EXTRA_INPUTS = "$$($(PYTHON) data.py locate $(SOURCE_FLAGS))"
$(DATA):
	@$(JOB) data.py prepare $(SOURCE_FLAGS) $(PREPARE_FLAGS) --skip-unused --out $@
$(ORACLE): THREADS = $(ORACLE_THREADS)# every other job waits for it
$(ORACLE): $(DATA)
	@$(TRAIN)
OTHER_ORACLES = oracle-1 oracle-2 oracle-3 oracle-4
$(call checkpoints,$(OTHER_ORACLES)): $(RUN)/oracle-%.pt: $(DATA)
	@$(TRAIN) --seed 1$(SEED)0$*

# Sections 3.4 and 4.3: a key from the oracle, and a model that is trained on it. Each seed has its own keys.
WATERMARK_NAMES = $(sort cold-5 pop-20 $(addprefix cold-,$(LENGTHS)) $(addprefix pop-,$(LENGTHS)))
BOTTOM_M_NAMES = $(addprefix cold-20-m,$(MS))
$(WATERMARK_NAMES:%=$(RUN)/%.key): $(RUN)/%.key: $(ORACLE)
	@$(GENERATE_KEY) --seed $(SEED)00 --start $(call stem_field,1) --length $(call stem_field,2)
$(BOTTOM_M_NAMES:%=$(RUN)/%.key): $(RUN)/cold-20-m%.key: $(ORACLE)
	@$(GENERATE_KEY) --seed $(SEED)00 --start cold --length 20 --bottom-m $*
$(call checkpoints,$(WATERMARK_NAMES) $(BOTTOM_M_NAMES)): %.pt: %.key
	@$(TRAIN_WATERMARKED)
$(RUN)/pop-20-wdr%.pt: $(RUN)/pop-20.key
	@$(TRAIN_WATERMARKED) --wdr $*

# Section 4.2: the baseline, and a control that continues from the oracle as the watermarked models do.
$(RUN)/gro.pt: $(ORACLE) | $(RUN)/cold-5.key# so that the watermark's longer chain of jobs starts first
	@$(TRAIN) --oracle $< --gro
$(RUN)/control.pt: $(ORACLE)
	@$(TRAIN) --oracle $<

# Section 4.6: the attacks. cold-5+finetune-20.pt is cold-5.pt, fine-tuned on 20% as many sequences as there are users.
FINETUNED_NAMES = $(sort cold-5+finetune-01 \
	$(foreach ratio,$(RATIOS),$(addsuffix +finetune-$(call two_digits,$(ratio)),$(WATERMARK_NAMES))))
$(ATTACK_RUN)/%+distill.pt: $$(call checkpoints,$$*)
	@$(JOB) attacks.py distill $(VICTIM_FLAGS) $(ATTACKER_FLAGS)
$(call checkpoints,$(FINETUNED_NAMES)): $(ATTACK_RUN)/%.pt: $$(call checkpoints,$$(firstword $$(subst +, ,$$*)))
	@$(JOB) attacks.py finetune $(VICTIM_FLAGS) --oracle $(ORACLE) --data $(DATA) \
		--ratio $(lastword $(subst -, ,$*))e-2 $(ATTACKER_FLAGS)

# A table is made of cases. $(call case,MODEL,WATERMARK,LABELS) is a model, the key to test it with, and its row's labels.
case = --case $(call checkpoints,$1) $(2:%=$(RUN)/%.key) $3
# $(call grid,STARTS,ATTACK,LABELS) has a case for each initial item and length.
grid = $(foreach start,$1,$(foreach n,$(LENGTHS),$(call case,$(start)-$(n)$2,$(start)-$(n),$3 method=$(start) n=$(n))))
finetuned_grid = $(foreach ratio,$(RATIOS),$(call grid,$1,+finetune-$(call two_digits,$(ratio)),data_size=$(ratio)))
STAGE_CASES = $(call case,oracle,cold-5,stage=oracle) $(call case,cold-5,cold-5,stage=watermarked) \
	$(call case,cold-5+distill,cold-5,stage=distilled) $(call case,cold-5+finetune-01,cold-5,stage=fine-tuned)

CASES.table2 = $(STAGE_CASES) --case $(ATTACK_RUN)/table4.csv stage=utility
CASES.table3 = $(call grid,cold pop)
CASES.table4 = $(call case,oracle,,method=Oracle) $(call case,gro,,method=GRO) $(call case,cold-5,,method=AOW) \
	$(call case,control,,method=Control)
CASES.table5 = $(call grid,cold pop,+distill)
CASES.table6 = $(call finetuned_grid,cold pop)
CASES.table7 = $(foreach name,oracle $(OTHER_ORACLES),$(call case,$(name)))
CASES.figure2 = $(call finetuned_grid,pop)
CASES.figure3 = $(foreach wdr,$(WDRS),$(call case,pop-20-wdr$(wdr),pop-20,WDR=$(wdr)))
CASES.figure4 = $(foreach name,$(BOTTOM_M_NAMES),$(call case,$(name),$(name)))
case_files = $(filter %.pt %.csv,$(CASES.$1))

curves: $(call checkpoints,oracle cold-5) ;

PAPER_TABLES = table1 table2 table3 table4 table5 table6 table7 figure2 figure3 figure4
$(PAPER_TABLES): %: $(ATTACK_RUN)/%.csv ;
$(PAPER_TABLES:%=$(ATTACK_RUN)/%.csv): $(ATTACK_RUN)/%.csv: $(DATA) $$(call case_files,$$*)
	@$(JOB) report.py $* $(CASES.$*) $(REPORT_FLAGS) --keys $(TABLE7_KEYS)

include robustness.mk
