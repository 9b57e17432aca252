# Only these two files may use instructions that the CPU could lack; select.c checks before a call.
ifneq ($(filter x86_64%,$(shell $(CC) -dumpmachine 2>/dev/null)),)
$(call objects,kernels/cpu/avx2.c):   ISA_FLAGS := -mavx2 -mf16c
$(call objects,kernels/cpu/avx512.c): ISA_FLAGS := -mavx512f -mavx512bw -mavx512dq
endif

# Without -fno-math-errno, a square root would need libm.
$(BUILD)/obj/kernels/cpu/%.o: FILE_FLAGS = -fno-math-errno $(ISA_FLAGS)
