# A program that starts ranks links SPAWN_OBJECTS before the static library, and SPAWN_LIBS.

SPAWN_OBJECTS := $(call objects,tools/run/spawn.c tools/run/binding.c)
SPAWN_LIBS    := -lhwloc
TOOL_SOURCES  := tools/children.c tools/origin.c # for the probe and the benchmark
PROGRAMS      += $(BUILD)/bin/onehop-run

$(BUILD)/bin/onehop-run: $(call objects,tools/run/main.c tools/run/preload.c) $(SPAWN_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ $(SPAWN_LIBS)

include tools/probe/rules.mk
