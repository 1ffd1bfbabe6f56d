// Saving, loading and exporting. file_peers.py does the same with the safetensors package.
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>

#include "lowprec/checkpoint.hpp"
#include "suite.hpp"

namespace bench {
namespace {

struct temporary_folder {
  std::string path = std::filesystem::temp_directory_path() / "lowprec-bench-XXXXXX";

  temporary_folder() {
    if (mkdtemp(path.data()) == nullptr)
      throw std::system_error(errno, std::generic_category(), path);
  }
  temporary_folder(const temporary_folder&) = delete;
  temporary_folder& operator=(const temporary_folder&) = delete;
  ~temporary_folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string file() const { return path + "/model.safetensors"; }
};

struct model_size {
  int64_t tensors;
  int64_t rows;
  int64_t columns;

  int64_t elements() const { return tensors * rows * columns; }
};

template <class T>
struct stored_model {
  model_size size;
  array<T> weights = gaussian<T>(size.elements());

  void list_state(lp::state_list& state) {
    for (int64_t i = 0; i < size.tensors; ++i) {
      T* const first = weights.data() + i * size.rows * size.columns;
      state.add(lp::named("layers." + std::to_string(i) + ".weight",
                          lp::view(first, size.rows, size.columns)));
    }
  }
};

// `prepare(folder, size)` returns the call, which copies tensors of `From` into tensors of `To`.
template <class From, class To, class Prepare>
void enter_file_case(const std::string& function, const Prepare& prepare) {
  const std::string types = type_name<From>() + "-to-" + type_name<To>();
  for (const model_size size : {model_size{1000, 16, 16}, model_size{4, 2048, 4096}}) {
    const std::string input = shape_text({size.tensors, size.rows, size.columns});
    const std::string work = lp::detail::text_of("files/", function, " ", types, " ", input);
    enter({function, input, types}, {work, types}, [=] {
      const auto folder = std::make_shared<temporary_folder>();
      const int64_t bytes = size.elements() * int64_t{sizeof(From) + sizeof(To)};
      return trial{.call = prepare(*folder, size),
                   .of_call = {.bytes = bytes, .elements = size.elements()},
                   .data = folder};
    });
  }
}

template <class T>
void enter_save() {
  enter_file_case<T, T>("save", [](const temporary_folder& folder, model_size size) {
    return [path = folder.file(), model = stored_model<T>{size}] { lp::save(path, model); };
  });
}

template <class From, class To>
void enter_load() {
  enter_file_case<From, To>("load", [](const temporary_folder& folder, model_size size) {
    lp::save(folder.file(), stored_model<From>{size});
    return
        [path = folder.file(), model = stored_model<To>{size}]() mutable { lp::load(path, model); };
  });
}

template <class To>
void enter_export(const std::string& dtype) {
  enter_file_case<float, To>("export", [=](const temporary_folder& folder, model_size size) {
    return [dtype, path = folder.path, model = stored_model<float>{size}] {
      lp::export_weights(path, {.dtype = dtype}, model);
    };
  });
}

const entries checkpoint_entries([] {
  enter_save<float>();
  enter_load<float, float>();
  enter_load<float, lp::bfloat16>();
  enter_load<lp::bfloat16, float>();
  enter_load<lp::half, lp::bfloat16>();
  enter_export<lp::bfloat16>("BF16");
  enter_export<lp::half>("F16");
});

}  // namespace
}  // namespace bench
