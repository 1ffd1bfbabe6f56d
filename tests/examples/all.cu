// The GPU's part of all.cpp.
#include "analog/example.hpp"
#include "charlm/example.hpp"
#include "common/on_gpu.cuh"
#include "examples/built.hpp"
#include "resnet/example.hpp"

namespace examples {
const on_gpu<built<mnist>, built<charlm>, built<resnet>, built<analog>> registered;
}
