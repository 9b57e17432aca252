# The PTX interpreter. Link SIM_PTX_OBJECTS with -lm.

SIM_PTX_OBJECTS := $(call objects,$(wildcard test/sim/ptx/*.c))
