PROBE         := $(BUILD)/bin/onehop-probe
PROBE_SOURCES := $(filter-out $(if $(NVCC),,%/cuda.c),$(wildcard tools/probe/*.c tools/probe/*/*.c)) $(TOOL_SOURCES)
PROGRAMS      += $(PROBE)

$(PROBE): $(call objects,$(PROBE_SOURCES)) $(STATIC_LIB)
	$(LINK) $^ -lhwloc -ljansson
