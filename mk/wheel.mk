# The wheel that needs no compiler, and the toolchains from conda-forge that it and the tests use.

MICROMAMBA ?= micromamba
TOOLCHAINS := $(abspath $(PLAIN_BUILD))/toolchains

CONDA_NVCC := cuda-nvcc-tools cuda-nvcc-dev_linux-64 cuda-cudart-dev cuda-driver-dev
CONDA_cuda-12.4 := cuda-version=12.4 $(CONDA_NVCC)
# Machine code from CUDA 12.9 runs on every driver from 550 on. This libxml2, which hwloc needs, is the
# build without ICU.
CONDA_wheel := cuda-version=12.9 $(CONDA_NVCC) gcc_linux-64=13 gxx_linux-64=13 sysroot_linux-64=2.28 \
               python=3.10 pip wheel auditwheel patchelf jansson 'libhwloc=*=default*' \
               'libxml2-16=2.15.4=hbdfff7e_*'

$(TOOLCHAINS)/%/installed: mk/wheel.mk
	@command -v $(MICROMAMBA) >/dev/null || \
	    { echo "onehop: this needs micromamba, to install $* from conda-forge" >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create -y -q -p $(@D) --override-channels -c conda-forge $(CONDA_$*)
	touch $@

WHEEL_TOOLS := $(TOOLCHAINS)/wheel
WHEEL_BUILD := $(PLAIN_BUILD)/manylinux
WHEEL_GCC   := $(WHEEL_TOOLS)/bin/x86_64-conda-linux-gnu-
WHEEL_ENV   := PATH="$(WHEEL_TOOLS)/bin:$$PATH" ONEHOP_BUILD=$(WHEEL_BUILD) CC=$(WHEEL_GCC)gcc \
               NVCC=$(WHEEL_TOOLS)/bin/nvcc NVCC_PREPEND_FLAGS="-ccbin $(WHEEL_GCC)g++" \
               CPPFLAGS="-idirafter $(WHEEL_TOOLS)/include" \
               LDFLAGS="-L$(WHEEL_TOOLS)/lib -Wl,-rpath-link,$(WHEEL_TOOLS)/lib"

.PHONY: wheel
wheel: $(WHEEL_TOOLS)/installed ## a manylinux wheel for x86-64 in build/wheel, with the programs; needs micromamba
	rm -rf $(WHEEL_BUILD)/unchecked $(PLAIN_BUILD)/wheel
	$(WHEEL_ENV) python -m pip wheel -q --disable-pip-version-check --no-deps -w $(WHEEL_BUILD)/unchecked .
	mk/repair-wheel $(WHEEL_TOOLS) $(WHEEL_BUILD)/unchecked/*.whl $(PLAIN_BUILD)/wheel
	@ls $(PLAIN_BUILD)/wheel/*.whl
