TESTS += test-install

.PHONY: test-install
test-install: $(STATIC_LIB) $(SHARED_LIB) $(PROGRAMS)
	ONEHOP_BUILD=$(abspath $(BUILD)) $(PYTHON) -m pytest test/install
