# The PTX interpreter. Link SIM_PTX_OBJECTS with -lm.

SIM_PTX_OBJECTS := $(call objects,$(wildcard test/sim/ptx/*.c))

# Its loops run over the 32 lanes of a warp, and are several times faster as vector code.
SIM_PTX_VECTORS := $(shell grep -qsw avx2 /proc/cpuinfo && echo -march=x86-64-v3)
$(SIM_PTX_OBJECTS): FILE_FLAGS := -O3 -fvisibility=hidden -frounding-math -fno-math-errno \
                                  -fno-trapping-math $(SIM_PTX_VECTORS)
