#include <nanobind/nanobind.h>
NB_MODULE(_kernels, module) {}
