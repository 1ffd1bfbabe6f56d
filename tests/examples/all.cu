// The GPU's part of all.cpp.
#include "analog/example.hpp"
#include "charlm/example.hpp"
#include "common/on_gpu.cuh"
#include "resnet/example.hpp"

const examples::on_gpu<examples::mnist, examples::charlm, examples::resnet, examples::analog>
    registered;
