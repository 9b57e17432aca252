include test/support/rules.mk

SOAK         := $(BUILD)/test/soak/soak
SOAK_SECONDS ?= 1800
SOAK_SEED    ?= $(shell date +%s)000
SOAK_NO_GPUS := echo "SKIPPED: the soak on simulated GPUs, since nvcc was not found"
soak_on_gpus  = $(if $(NVCC),LD_LIBRARY_PATH=$(SIM_DIR) $(SOAK) --device cuda $(1),$(SOAK_NO_GPUS))

$(SOAK): $(call objects,$(wildcard test/soak/*.c)) $(SUPPORT_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ $(SUPPORT_LIBS)

TEST_BUILDS += $(SOAK)
TESTS       += test-soak

.PHONY: soak-run soak-cpu soak-gpus test-soak
soak-run: soak-cpu soak-gpus

soak-cpu: $(SOAK)
	$(SOAK) --device cpu --seed $(SOAK_SEED) --seconds $(SOAK_SECONDS)

soak-gpus: $(SOAK) $(if $(NVCC),sim)
	$(call soak_on_gpus,--seed $(SOAK_SEED) --seconds $(SOAK_SECONDS))

test-soak: $(SOAK) $(if $(NVCC),sim)
	$(SOAK) --device cpu --programs 3
	$(call soak_on_gpus,--seed 66 --programs 5)
