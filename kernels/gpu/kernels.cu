// One module holds every collective's kernels: rules.mk has each of their files included here.
