# The toolkit may lack nvml.h, so the tests take it from NVIDIA's package in test/requirements.txt.

NVML_HEADER := $(BUILD)/include/nvml.h
NVML_USERS  := test/sim/nvml/nvml.c test/sim/tests/settings_test.c
NVML_BUILDS := $(call objects,$(NVML_USERS)) $(NVML_USERS:%=$(BUILD)/lint/%.ok)

$(NVML_BUILDS): $(NVML_HEADER)
$(NVML_BUILDS): OH_CPPFLAGS += -isystem $(dir $(NVML_HEADER))

$(NVML_HEADER): test/requirements.txt | $(filter $(VENV)/%,$(PYTHON))
	@mkdir -p $(@D)
	cp "$$($(PYTHON) -c 'import nvidia.cu13 as found; print(*found.__path__)')/include/nvml.h" $@
