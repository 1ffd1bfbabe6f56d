#include <nanobind/nanobind.h>
NB_MODULE(_arrays, module) {}
