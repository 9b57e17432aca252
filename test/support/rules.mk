# The harness: link $(SUPPORT_OBJECTS) $(STATIC_LIB) $(SUPPORT_LIBS). Parts whose rules.mk is read
# before this one include it themselves.
ifndef SUPPORT_OBJECTS
SUPPORT_OBJECTS := $(call objects,$(wildcard test/support/*.c))
SUPPORT_LIBS    := -lcmocka -lm
endif
