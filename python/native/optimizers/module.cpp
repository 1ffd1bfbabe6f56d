#include <nanobind/nanobind.h>
NB_MODULE(_optimizers, module) {}
