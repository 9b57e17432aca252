# The toolkit may lack nvml.h, so the tests take it from NVIDIA's package in test/requirements.txt.

NVML_HEADER := $(BUILD)/include/nvml.h
NVML_USERS  := test/sim/nvml/nvml.c test/sim/tests/settings_test.c
NVML_BUILDS := $(call objects,$(NVML_USERS)) $(NVML_USERS:%=$(BUILD)/lint/%.ok)

$(NVML_BUILDS): $(NVML_HEADER)
$(NVML_BUILDS): OH_CPPFLAGS += -isystem $(dir $(NVML_HEADER))

# In an environment of its own, so that `make sim` need not install all that the tests do.
NVML_PACKAGE := $(shell grep '^nvidia-nvml-dev=' test/requirements.txt)
NVML_VENV    := $(BUILD)/$(subst ==,-,$(NVML_PACKAGE))

$(NVML_HEADER): $(NVML_VENV)/installed
	@mkdir -p $(@D)
	cp $(NVML_VENV)/lib/python*/site-packages/nvidia/*/include/nvml.h $@

$(NVML_VENV)/installed:
	python3 -m venv $(@D)
	$(@D)/bin/python -m pip install -q --disable-pip-version-check --no-deps $(NVML_PACKAGE)
	touch $@
