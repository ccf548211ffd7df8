// What a kernel throws before it touches memory. The entry points return the reason.
#pragma once

namespace iq {

struct BadLengths {
  const char* reason;
};

}  // namespace iq
