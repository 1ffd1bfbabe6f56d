// It must fail to compile. Left to itself, nvcc emits a kernel that does nothing.
#include "lowprec/cuda.cuh"

struct only_on_host {
  float operator()(float x) const { return 2 * x; }
};

void misuse(lowprec::array_view<float, 1> values) {
  lowprec::transform(lowprec::gpu{}, only_on_host{}, values, values);
}
