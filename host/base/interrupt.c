#include "base/interrupt.h"

bool (*oh_is_interrupted)(void);
