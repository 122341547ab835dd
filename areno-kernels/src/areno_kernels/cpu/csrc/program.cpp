#include "program.h"

EXPORT void run(const Word* program, int64_t words) {
  for (const Word* call = program; call < program + words; call += 2 + call[1].whole)
    call[0].function(call + 2);
}
