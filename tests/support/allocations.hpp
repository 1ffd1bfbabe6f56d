#pragma once

#include <cstdint>

namespace test {

// How often any thread has called operator new.
std::int64_t allocations();

// Makes one call of it throw, after `spared` others. A negative number calls that off.
void fail_allocation(std::int64_t spared);

}  // namespace test
