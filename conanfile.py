"""The Conan recipe: `conan create .` in this folder."""

import re
from pathlib import Path

from conan import ConanFile
from conan.tools.build import check_min_cppstd
from conan.tools.cmake import CMake, cmake_layout


class Lowprec(ConanFile):
    name = "lowprec"
    description = "Reduced-precision arithmetic and training"
    license = "Apache-2.0"
    package_type = "header-library"
    settings = "os", "arch", "compiler", "build_type"
    generators = "CMakeToolchain"
    implements = ("auto_header_only",)
    exports_sources = "CMakeLists.txt", "LICENSE", "cmake/*", "include/*", "src/*"

    def set_version(self) -> None:
        header = Path(self.recipe_folder, "include/lowprec/core/version.hpp").read_text("utf-8")
        self.version = ".".join(re.findall(r"#define LOWPREC_VERSION_\w+ (\d+)", header))

    def validate(self) -> None:
        if self.settings.compiler.get_safe("cppstd"):
            check_min_cppstd(self, 20)

    def layout(self) -> None:
        cmake_layout(self)

    def build(self) -> None:
        CMake(self).configure({"LOWPREC_BUILD_TESTS": "OFF", "LOWPREC_BUILD_EXAMPLES": "OFF"})

    def package(self) -> None:
        CMake(self).install()

    def package_info(self) -> None:
        # Our own CMake package also has lowprec::kernels, and finds its user's OpenMP.
        self.cpp_info.set_property("cmake_find_mode", "none")
        self.cpp_info.builddirs = ["share/cmake/lowprec"]
        self.cpp_info.bindirs = []
        self.cpp_info.libdirs = []
