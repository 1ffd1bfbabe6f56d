// Matrix Market files, gzipped or not. CHOLMOD reads them.
#pragma once

#include <cholmod.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <limits>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/input_file.hpp"
#include "solve/system.hpp"

namespace examples::solver {

// The file from its banner on, without comments. CHOLMOD would guess at a file that has no banner,
// allocate whatever size it announces, and read "1,5", "1D5" and a missing value all as 1.
inline std::string checked_text(input_file& file) {
  constexpr std::size_t max_bytes = std::size_t{4} << 30U;
  const auto bytes = file.read_up_to(max_bytes);
  if (bytes.size() == max_bytes) file.fail("is over the limit of 4 GiB");
  std::string text(bytes.begin(), bytes.end());
  std::ranges::transform(text, text.begin(), [](unsigned char each) {
    return static_cast<char>(each == '\r' ? '\n' : std::tolower(each));
  });
  const std::string mark = "%%matrixmarket";
  const std::size_t start = text.find(mark);
  if (start == std::string::npos) file.fail("has no line that starts with %%MatrixMarket");

  std::istringstream lines(text.substr(start + mark.size()));
  std::string banner;
  std::getline(lines, banner);
  const auto says = [&](const char* word) { return banner.find(word) != std::string::npos; };
  if (says("complex")) file.fail("holds complex numbers, and only real systems can be solved");
  const std::ptrdiff_t in_an_entry = says("array") ? 1 : 3 - (says("pattern") ? 1 : 0);
  text.clear();
  for (std::string line; std::getline(lines, line);) {
    line.erase(std::min(line.find('%'), line.size()));
    std::istringstream words(line);
    const auto count = std::distance(std::istream_iterator<std::string>(words), {});
    if (count == 0) continue;
    if (line.find_first_not_of("0123456789+-.e \t") != std::string::npos)
      file.fail("has a line that is not finite numbers: " + line.substr(0, 60));
    if (!text.empty() && count != in_an_entry)
      file.fail("has an entry that is not " + std::to_string(in_an_entry) +
                " number(s): " + line.substr(0, 60));
    text += line + '\n';
  }
  double rows = 0;
  double columns = 0;
  std::istringstream(text) >> rows >> columns;
  if (std::min(rows, columns) < 1 || std::max(rows, columns) > max_unknowns)
    file.fail("must have from 1 to " + std::to_string(max_unknowns) + " rows and columns");
  return "%%MatrixMarket" + banner + '\n' + text;
}

inline dense_matrix dense_copy(const cholmod_dense& stored, const input_file& /*file*/) {
  dense_matrix matrix(static_cast<index_t>(stored.nrow), static_cast<index_t>(stored.ncol));
  const auto* value = static_cast<const double*>(stored.x);
  for (index_t j = 0; j < matrix.columns; ++j) {
    for (index_t i = 0; i < matrix.rows; ++i) matrix.view()(i, j) = *value++;
  }
  return matrix;
}

inline dense_matrix dense_copy(const cholmod_triplet& stored, const input_file& file) {
  dense_matrix matrix(static_cast<index_t>(stored.nrow), static_cast<index_t>(stored.ncol));
  const auto a = matrix.view();
  for (std::size_t n = 0; n < stored.nnz; ++n) {
    const int i = static_cast<const int*>(stored.i)[n];
    const int j = static_cast<const int*>(stored.j)[n];
    const double value = static_cast<const double*>(stored.x)[n];
    if (a(i, j) != 0) {
      file.fail("gives row " + std::to_string(i + 1) + ", column " + std::to_string(j + 1) +
                " twice; a symmetric file lists only one triangle");
    }
    a(i, j) = value;
    if (stored.stype != 0) a(j, i) = value;
  }
  return matrix;
}

inline dense_matrix read_matrix_market(const std::filesystem::path& path) {
  input_file file(path);
  std::string text = checked_text(file);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> stream(
      fmemopen(text.data(), text.size(), "r"), std::fclose);
  cholmod_common common;
  cholmod_start(&common);
  common.print = 0;
  common.prefer_binary = 1;  // or it would make up the values of a symmetric pattern
  static const char* cause = "";
  common.error_handler = [](int, const char*, int, const char* message) { cause = message; };

  const auto take = [&]<class Stored>(Stored* stored, int (*release)(Stored**, cholmod_common*)) {
    const auto free = [&](Stored* each) { release(&each, &common); };
    const std::unique_ptr<Stored, decltype(free)> owner(stored, free);
    if (stored->xtype != CHOLMOD_REAL) file.fail("has a number that cannot be read");
    return dense_copy(*stored, file);
  };
  int kind = 0;
  void* const found = cholmod_read_matrix(stream.get(), 0, &kind, &common);
  if (found == nullptr) file.fail("is no valid Matrix Market file: " + std::string(cause));
  dense_matrix matrix = kind == CHOLMOD_DENSE
                            ? take(static_cast<cholmod_dense*>(found), cholmod_free_dense)
                            : take(static_cast<cholmod_triplet*>(found), cholmod_free_triplet);
  if (char extra = 0; std::fscanf(stream.get(), " %c", &extra) == 1)
    file.fail("has more entries than its size line announces");
  if (!std::ranges::all_of(matrix.values, [](double x) { return std::isfinite(x); }))
    file.fail("holds a number of 1e308 or more");
  return matrix;
}

inline constexpr const char* solution_header =
    "%%MatrixMarket matrix array real general\n% The solution from lowprec's example solve\n";

inline void write_solution(const std::filesystem::path& path, const std::vector<double>& x) {
  std::ofstream file(path);
  file.precision(std::numeric_limits<double>::max_digits10);
  file << solution_header << x.size() << " 1\n";
  for (const double each : x) file << each << '\n';
  if (!file.flush()) throw std::runtime_error(path.string() + " cannot be written");
}

}  // namespace examples::solver
