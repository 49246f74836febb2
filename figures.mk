# The figures of Dong et al. and Tan et al. docs/figures.md describes the variables.

# Only make's command line sets these, since such names are common in environments.
SCALE := quick
LAUNCHER :=
OUT :=
DATA :=

DONG_FIGURES := $(addprefix dong-fig,1 2 3 4 5 6 7)
TAN_FIGURES := $(addprefix tan-fig,1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)

# A value as one word of the shell, and as one value of a Hydra override.
shell_word = '$(subst ','\'',$(1))'
override_word = $(if $(2),$(call shell_word,$(1)="$(subst ",\",$(2))"))
FIGURE_OVERRIDES = $(if $(LAUNCHER),$(call shell_word,launcher=$(LAUNCHER))) \
	$(call override_word,data.root,$(value DATA)) $(ARGS)

.PHONY: figures $(DONG_FIGURES) $(TAN_FIGURES)

$(DONG_FIGURES) $(TAN_FIGURES): $(ENV)
	$(GAPSCOPE) run -m experiment=$(subst -,_,$@) $(call shell_word,scale=$(SCALE)) \
	$(call override_word,out,$(value OUT)) $(FIGURE_OVERRIDES)

# One process, so that torch is imported and each data set is read once.
figures: $(ENV) ## draw all 22 figures (SCALE=quick|medium|paper, LAUNCHER=, OUT=, DATA=, ARGS=)
	$(patsubst %gapscope,%python,$(GAPSCOPE)) -m gapscope.pipeline.figures \
	--scale $(call shell_word,$(SCALE)) $(if $(value OUT),--out $(call shell_word,$(value OUT))) \
	$(FIGURE_OVERRIDES)

help::
	@echo "One figure of Dong et al.: $(DONG_FIGURES)"
	@echo "One figure of Tan et al.:  $(TAN_FIGURES)"
