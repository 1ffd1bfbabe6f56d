// The GPU's part of all.cpp.
#include "analog/example.hpp"
#include "charlm/example.hpp"
#include "common/on_gpu.cuh"
#include "examples/built.hpp"
#include "resnet/example.hpp"

namespace examples {
const bool registered =
    register_all<built<mnist>, gpu_device>() && register_all<built<charlm>, gpu_device>() &&
    register_all<built<resnet>, gpu_device>() && register_all<built<analog>, gpu_device>();
}
