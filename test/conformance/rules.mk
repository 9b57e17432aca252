include test/support/rules.mk

CONFORMANCE := $(BUILD)/test/conformance/conformance

$(CONFORMANCE): $(call objects,$(wildcard test/conformance/*.c)) $(SUPPORT_OBJECTS) $(STATIC_LIB)
	$(LINK) $^ $(SUPPORT_LIBS)

TEST_BUILDS += $(CONFORMANCE)
