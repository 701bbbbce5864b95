# Beyond the paper: more watermarks, and more attacks on each. experiments.mk includes this file.

# One line defines an attack: its script, its subcommand and its flags.
ATTACKER_MODEL = $(call checkpoints,own)
ATTACK.distill = attacks.py distill $(ATTACKER_FLAGS)
ATTACK.distill-random = attacks.py distill --queries random $(ATTACKER_FLAGS)
ATTACK.distill-real = attacks.py distill --queries real --data $(DATA) $(ATTACKER_FLAGS)
ATTACK.distill-across = attacks.py distill --model $(OTHER_ARCHITECTURE) $(ATTACKER_FLAGS)
ATTACK.finetune-01 = attacks.py finetune --oracle $(ORACLE) --data $(DATA) --ratio 0.01 $(ATTACKER_FLAGS)
ATTACK.finetune-20 = attacks.py finetune --oracle $(ORACLE) --data $(DATA) --ratio 0.2 $(ATTACKER_FLAGS)
ATTACK.finetune-real = attacks.py finetune --real --data $(DATA) --ratio 0.2 $(ATTACKER_FLAGS)
ATTACK.prune = thief.py prune --ratio 0.5
ATTACK.average = thief.py average --other $(RUN)/$(VICTIM_WATERMARK)-2.pt
ATTACK.demote = thief.py demote --ratio 0.8
ATTACK.forget = thief.py forget --ratio 0.2
ATTACK.noise = thief.py noise --size 0.5
ATTACK.project = thief.py project --ratio 0.5
ATTACK.reflect = thief.py reflect --ratio 0.7
ATTACK.remark = thief.py remark
ATTACK.shuffle-10 = thief.py shuffle --top 10
ATTACK.shuffle-100 = thief.py shuffle --top 100
ATTACK.popular = thief.py popular --shortest 5
ATTACK.popular-20 = thief.py popular --shortest 20
ATTACK.rerank = thief.py rerank --other $(ATTACKER_MODEL) --top 50
ATTACK.rerank-20 = thief.py rerank --other $(ATTACKER_MODEL) --top 20
ATTACK.rerank-30 = thief.py rerank --other $(ATTACKER_MODEL) --top 30
ATTACK.blend = thief.py blend --other $(ATTACKER_MODEL)
ATTACK.blend-light = thief.py blend --other $(ATTACKER_MODEL) --weight 0.3
ATTACK.route = thief.py route --other $(ATTACKER_MODEL) --ratio 0.1
ATTACK.spot-by-rule = thief.py spot-by-rule --other $(ATTACKER_MODEL)
ATTACK.spot-10 = thief.py spot --other $(ATTACKER_MODEL) --data $(DATA) --divert 0.1
ATTACK.spot-45 = thief.py spot --other $(ATTACKER_MODEL) --data $(DATA) --divert 0.45
ATTACK.spot-70 = thief.py spot --other $(ATTACKER_MODEL) --data $(DATA) --divert 0.7
ATTACK.scan = thief.py scan --pairs 5
ATTACK.scan-1 = thief.py scan --pairs 1

# A plugin's attacks run with their default strengths.
PLUGIN_ATTACKS := $(if $(PLUGINS),$(shell $(PYTHON) -c 'import sys, thief; thief.print_make_definitions(sys.argv[1:])' $(PLUGINS)))
plugin_attack = ATTACK.$(firstword $1) ?= thief.py $(firstword $1) $(if $(filter data,$1),--data $$(DATA)) \
	$(if $(filter other,$1),--other $$(ATTACKER_MODEL)) $(if $(filter recipe,$1),$$(ATTACKER_FLAGS))
$(foreach definition,$(PLUGIN_ATTACKS),$(eval $(call plugin_attack,$(subst :, ,$(definition)))))

# Attacks joined by + are applied in turn.
COMBINED_ATTACKS = scan-1+distill scan-1+forget scan-1+forget+finetune-real distill+finetune-real finetune-real+rerank \
	project+finetune-real project+finetune-real+rerank finetune-real+blend-light+rerank-30 finetune-real+spot-10
ATTACK_NAMES = $(or $(ATTACKS),$(sort $(patsubst ATTACK.%,%,$(filter ATTACK.%,$(.VARIABLES)))) $(COMBINED_ATTACKS))
OTHER_ARCHITECTURE = $(if $(findstring sasrec,$(MODEL) $(TRAIN_FLAGS)),bert4rec,sasrec)

# The schemes: the paper's, each one in aowkit/schemes.py or a plugin, and grain.
LIST_SCHEMES = import sys; from aowkit import plugins, schemes; [*map(plugins.load_plugin, sys.argv[1:])]; print(*schemes.SCHEMES)
SEQUENCE_SCHEMES := $(shell $(PYTHON) -c '$(LIST_SCHEMES)' $(PLUGINS))
SCHEME_NAMES = $(or $(MARKS),paper $(SEQUENCE_SCHEMES) grain)
watermark_name = $(patsubst paper,cold-5,$1)

# WATERMARK.pt is the owner's copy, and WATERMARK-2.pt a second licensee's.
$(SEQUENCE_SCHEMES:%=$(RUN)/%.key): $(RUN)/%.key: $(ORACLE)
	@$(GENERATE_KEY) --seed $(SEED)00 --scheme $*
$(SEQUENCE_SCHEMES:%=$(RUN)/%-2.key): $(RUN)/%-2.key: $(ORACLE)
	@$(GENERATE_KEY) --seed $(SEED)02 --scheme $*
$(RUN)/cold-5-2.key: $(ORACLE)
	@$(GENERATE_KEY) --seed $(SEED)02
$(call checkpoints,$(SEQUENCE_SCHEMES) $(SEQUENCE_SCHEMES:=-2) cold-5-2): %.pt: %.key
	@$(TRAIN_WATERMARKED)
ADD_GRAIN = $(JOB) mark.py --model $< --key $(@:.pt=.key) --force --out $@
$(RUN)/grain.pt: $(RUN)/control.pt
	@$(ADD_GRAIN) --seed $(SEED)00
$(RUN)/grain-2.pt: $(RUN)/control.pt $(RUN)/grain.pt
	@$(ADD_GRAIN) --seed $(SEED)02 --like $(RUN)/grain.key

# Models that were never watermarked. The attacker's is trained on a fifth of the users.
$(RUN)/oracle-across.pt: $(ORACLE)
	@$(TRAIN) --model $(OTHER_ARCHITECTURE)
$(ATTACKER_MODEL): $(ORACLE)
	@$(JOB) thief.py honest $(VICTIM_FLAGS) --data $(DATA) --ratio 0.2 $(ATTACKER_FLAGS)

# spread+scan-1+forget.pt is made from spread+scan-1.pt by the attack forget, and from any model that its flags name.
last_attack = $(lastword $(subst +, ,$1))
victim_name = $(patsubst %+$(call last_attack,$1),%,$1)
with_victims = $(if $(findstring +,$1),$1 $(call with_victims,$(call victim_name,$1)))
FINAL_NAMES = $(foreach watermark,$(call watermark_name,$(SCHEME_NAMES)),$(addprefix $(watermark)+,$(ATTACK_NAMES)))
ATTACKED_NAMES = $(sort grain+average $(foreach name,$(FINAL_NAMES),$(call with_victims,$(name))))
VICTIM_WATERMARK = $(firstword $(subst +, ,$*))
ATTACK_COMMAND = $(or $(ATTACK.$(call last_attack,$*)),$(error there is no attack named $(call last_attack,$*)))
ATTACK_INPUTS = $(call checkpoints,$(call victim_name,$*)) $(filter %.pt,$(ATTACK_COMMAND))
$(call checkpoints,$(filter-out $(FINETUNED_NAMES) %+distill,$(ATTACKED_NAMES))): $(ATTACK_RUN)/%.pt: $$(ATTACK_INPUTS)
	@$(JOB) $(ATTACK_COMMAND) $(VICTIM_FLAGS)

# Two checks on the fast profile's short budgets: longer students, and GRO from scratch beside an oracle of its budget.
$(ATTACK_RUN)/cold-5+distill-x%.pt: $(RUN)/cold-5.pt
	@$(JOB) attacks.py distill $(VICTIM_FLAGS) $(ATTACKER_FLAGS) --longer $*
$(call checkpoints,oracle-long gro-long): $(RUN)/%-long.pt: $(DATA)
	@$(TRAIN) --longer $(GRO_LONGER) $(if $(filter gro,$*),--gro)

# The tables.
victim_and_student = $(call case,$1,,victim=$2) $(call case,$1+distill)
student_name = cold-5+distill$(addprefix -x,$(filter-out 1,$1))
scheme_case = $(call case,$2,$(call watermark_name,$1),scheme=$1 $3)
robustness_cases = $(call scheme_case,$1,$(call watermark_name,$1),attack=none) \
	$(foreach attack,$(ATTACK_NAMES),$(call scheme_case,$1,$(call watermark_name,$1)+$(attack),attack=$(attack))) \
	$(foreach name,$(INNOCENTS),$(call scheme_case,$1,$(name),innocent=$(name)))

CASES.demo = $(STAGE_CASES)
CASES.students = $(call victim_and_student,control,Control) $(call victim_and_student,gro,GRO) \
	$(call victim_and_student,cold-5,AOW)
CASES.gro = $(call victim_and_student,oracle-long,Oracle) $(call victim_and_student,gro-long,GRO)
CASES.survival = $(foreach budget,$(LONGER),$(call case,$(call student_name,$(budget)),cold-5,budget=$(budget) method=cold n=5))
CASES.tracing = $(call case,grain,grain,attack=none) $(call case,grain+distill,,attack=distill) \
	$(call case,grain+average,grain-2,attack=average)
CASES.audit = $(foreach name,oracle oracle-1 oracle-2 oracle-across control,$(call case,$(name),,suspect=$(name))) \
	$(call case,grain,grain,suspect=grain)
CASES.cost = $(call case,control) $(foreach scheme,$(SCHEME_NAMES),$(call scheme_case,$(scheme),$(call watermark_name,$(scheme))))
$(foreach scheme,$(SCHEME_NAMES),$(eval CASES.robustness-$(scheme) = $$(call robustness_cases,$(scheme))))

OTHER_TABLES = demo students gro survival tracing audit cost
ROBUSTNESS_PARTS = $(SCHEME_NAMES:%=$(ATTACK_RUN)/robustness-%.csv)
$(OTHER_TABLES): %: $(ATTACK_RUN)/%.csv ;
$(OTHER_TABLES:%=$(ATTACK_RUN)/%.csv) $(ROBUSTNESS_PARTS): $(ATTACK_RUN)/%.csv: $$(call case_files,$$*)
	@$(JOB) robustness.py $(call stem_field,1) $(CASES.$*) $(REPORT_FLAGS) --keys $(AUDIT_KEYS)
robustness: $(ROBUSTNESS_PARTS)
	@$(if $(JOB_PLAN_FILE),true,$(PYTHON) -m aowkit.tables $^ --out $(ATTACK_RUN)/$@.csv)
