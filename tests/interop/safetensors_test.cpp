#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "lowprec/checkpoint.hpp"
#include "lowprec/interop/safetensors/crc32.hpp"
#include "lowprec/interop/safetensors/file.hpp"
#include "support/arrays.hpp"
#include "support/files.hpp"
#include "support/processes.hpp"

namespace {

std::string record(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return R"({"dtype":")" + dtype + R"(","shape":[)" + shape + R"(],"data_offsets":[)" + offsets +
         "]}";
}

// With metadata, a scalar, an empty tensor, odd offsets and an unknown type and field.
std::string unusual_file() {
  return test::safetensors(
      R"( {"__metadata__":{"format":"pt"},"flag":)" + record("BOOL", "", "0,1") + R"(,"none":)" +
          record("F32", "0,3", "1,1") + R"(,"w":)" + record("F32", "2", "1,9") + R"(,"count":)" +
          record("I64", "", "9,17") +
          R"(,"z":{"note":[1.5],"dtype":"C64","shape":[],"data_offsets":[17,25]}})" + "\r\n",
      "\1" + test::bytes_of(1.5F) + test::bytes_of(65510.0F) + test::bytes_of(std::int64_t{300}) +
          std::string(8, 'z'));
}

// Saves 4 MB in a process that may write 1 MB, and returns its status.
int save_past_a_limit(const test::temporary_file& file, void (*on_limit)(int)) {
  const pid_t child = fork();
  if (child == 0) {
    const rlimit size{1 << 20, 1 << 20};
    setrlimit(RLIMIT_FSIZE, &size);
    (void)std::signal(SIGXFSZ, on_limit);
    const std::vector<float> large(1 << 20);
    const std::string said = test::error_of([&] { lp::save(file.path(), lp::named("w", large)); });
    _exit(said.ends_with("File too large") ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

// Loads every finite code of a 16-bit type that `To` has room for.
template <class From, class To>
void check_loads_as_cast() {
  std::vector<From> stored;
  std::vector<To> expected;
  for (std::uint32_t bits = 0; bits < 1U << 16U; ++bits) {
    const auto value = std::bit_cast<From>(static_cast<std::uint16_t>(bits));
    if (!(std::abs(float{value}) < 65520)) continue;
    stored.push_back(value);
    expected.push_back(To(float{value}));
  }
  const test::temporary_file file;
  lp::save(file.path(), lp::named("w", stored));
  std::vector<To> loaded(stored.size());
  lp::load(file.path(), lp::named("w", loaded));
  CHECK(std::ranges::equal(std::as_bytes(std::span(loaded)), std::as_bytes(std::span(expected))));
}

}  // namespace

TEST_CASE("a file of another writer loads, with its numbers converted") {
  const test::temporary_file file;
  file.write(unusual_file());
  bool flag = false;
  std::vector<lp::half> w(2);
  std::int16_t count = 0;
  const auto report =
      lp::load(file.path(), lp::named("flag", flag), lp::named("w", w),
               lp::named("none", lp::view(w.data(), 0, 3)), lp::named("count", count));
  CHECK((flag && w[0] == 1.5F && w[1] == 65504.0F && count == 300));
  CHECK(report.unused == std::vector<std::string>{"z"});
  CHECK(lp::list_tensors(file.path()).at("none").shape == std::vector<lp::index_t>{0, 3});

  std::int8_t small = 0;
  float real = 0;
  w.assign(2, lp::half(0));
  CHECK_REFUSED("'count' holds a value that is out of range",
                lp::load(file.path(), lp::named("w", w), lp::named("count", small)));
  CHECK(w[0] == 0.0F);
  CHECK_REFUSED("'count' is I64 in the file", lp::load(file.path(), lp::named("count", real)));
  CHECK_REFUSED("'z' is C64 in the file", lp::load(file.path(), lp::named("z", real)));
  CHECK_REFUSED("is const", lp::load(file.path(), lp::named("flag", std::as_const(flag))));
}

TEST_CASE("a shape is not believed when its type is unknown") {
  struct sized_by_the_file {
    static void list_state(lp::state_list& state) { state.table().shape_in_file("z"); }
  } growing;
  const test::temporary_file file;
  file.write(unusual_file());
  CHECK_REFUSED("'z' is C64, which lowprec cannot read", lp::load(file.path(), growing));
}

TEST_CASE("any name is kept as text, and a long tensor whole") {
  const test::temporary_file file;
  const std::string name = "\"},\\\n<é>";
  const auto values = test::random(77).values<float>(300'001);
  lp::save(file.path(), lp::named(name, values));
  std::vector<double> loaded(values.size());
  lp::load(file.path(), lp::named(name, loaded));
  CHECK((loaded == std::vector<double>(values.begin(), values.end())));
  CHECK_REFUSED("not valid UTF-8", lp::save(file.path(), lp::named("\xff", 1)));
  CHECK_REFUSED("cannot be named", lp::save(file.path(), lp::named("__metadata__", 1)));
}

TEST_CASE("a damaged file is refused with its fault") {
  const auto one = [](const std::string& entry, std::size_t bytes) {
    return test::safetensors(R"({"w":)" + entry + "}", std::string(bytes, '\0'));
  };
  const std::string fine = record("F32", "1", "0,4");
  std::string many_axes = "1";
  for (int axis = 0; axis < 64; ++axis) many_axes += ",1";
  const std::pair<const char*, std::string> faults[] = {
      {"only 0 bytes", ""},
      {"it is compressed", std::string("\x1f\x8b\x08\x00\x00\x00\x00\x01\x00\x03", 10)},
      {"exceeds 100000000", test::bytes_of(std::uint64_t{100'000'001})},
      {"truncated within its header", one(fine, 4).substr(0, 20)},
      {"truncated: 'w' lacks 1 bytes", one(fine, 3)},
      {"1 bytes after its last", one(fine, 5)},
      {"not valid JSON", test::safetensors("{")},
      {"has a list", test::safetensors(std::string(1 << 20, '['))},
      {"nested deeper", one(record("F32", std::string(1 << 20, '['), "0,4"), 4)},
      {"more than 64 axes", one(record("F32", many_axes, "0,4"), 4)},
      {"a negative number", one(record("F32", "-1", "0,4"), 4)},
      {"wrong size for F32 of shape", one(record("F32", "4294967296,4294967296", "0,0"), 0)},
      {"lacks a dtype", one("{}", 0)},
      {"leaves a gap", one(record("F32", "1", "4,8"), 8)},
      {"overlaps", one(fine + R"(,"x":)" + fine, 4)},
      {"names 'w' twice", one(fine + R"(,"w":)" + fine, 4)},
      {"format version 2", test::safetensors(R"({"__metadata__":{"lowprec.version":"2"}})")}};
  const test::temporary_file file;
  float w = 7;
  CHECK_REFUSED("No such file", lp::load(file.path(), lp::named("w", w)));
  for (const auto& fault : faults) {
    file.write(fault.second);
    CHECK_REFUSED(fault.first, lp::load(file.path(), lp::named("w", w)));
  }
  CHECK(w == 7);
}

TEST_CASE("a mutated file loads, or is refused and changes nothing") {
  const test::temporary_file file;
  const std::string alphabet = std::string("{}[]\",:-.e0123456789FU\\\xff") + '\0';
  test::random draw(78);
  int loads = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    std::string bytes = unusual_file();
    const auto place = [&](const std::string& text) {
      return static_cast<std::size_t>(draw.between(0, std::ssize(text) - 1));
    };
    do {
      const std::size_t at = place(bytes);
      if (draw.one_in(4)) {
        std::swap(bytes[at], bytes[place(bytes)]);
      } else {
        bytes[at] = alphabet[place(alphabet)];
      }
    } while (draw.one_in(2));
    file.write(bytes);
    std::vector<float> w = {7, 7};
    int count = 7;
    try {
      lp::load(file.path(), lp::named("w", w), lp::named("count", count));
      ++loads;
    } catch (const lp::error&) {
      REQUIRE((w == std::vector<float>{7, 7} && count == 7));
    }
  }
  CHECK((loads > 50 && loads < 750));
}

TEST_CASE("a full disk or a kill leaves the old file whole") {
  const test::temporary_file file;
  lp::save(file.path(), lp::named("w", 1));
  const std::string old = file.read();
  CHECK(save_past_a_limit(file, SIG_IGN) == 0);
  CHECK(file.files_in_folder() == 1);
  const int status = save_past_a_limit(file, [](int) { (void)std::raise(SIGKILL); });
  CHECK(WTERMSIG(status) == SIGKILL);
  CHECK(file.read() == old);
}

TEST_CASE("so does a disk that fills with the last bytes of an export, or of a report") {
  const test::temporary_file file;
  const auto export_two = [&](float value, std::size_t length) {
    const std::vector values(length, value);
    lp::export_weights(file.beside("model"), {.max_shard_bytes = 4}, lp::named("a", value),
                       lp::named("b", values));
  };
  export_two(1, 1);
  file.write("old");
  const auto fails_past_a_limit = [](const auto& f) {
    return test::succeeds_in_child([&] {
      const rlimit size{1000, 1000};
      setrlimit(RLIMIT_FSIZE, &size);
      (void)std::signal(SIGXFSZ, SIG_IGN);
      return test::error_of(f).ends_with("File too large");
    });
  };
  CHECK(fails_past_a_limit([&] { export_two(2, 250); }));
  float a = 0;
  lp::load(file.beside("model"), lp::named("a", a));
  CHECK(a == 1);

  CHECK(fails_past_a_limit([&] { lp::write_report(file.path(), lp::diagnostics()); }));
  CHECK((file.read() == "old" && file.files_in_folder() == 2));
  lp::write_report(file.path(), lp::diagnostics());
  CHECK((file.read().ends_with("</html>\n") && file.files_in_folder() == 2));
}

TEST_CASE("killed saves leave one file at most, and a save under way is left alone") {
  const test::temporary_file file;
  for (int i = 0; i < 4; ++i) save_past_a_limit(file, [](int) { (void)std::raise(SIGKILL); });
  CHECK(file.files_in_folder() == 1);

  lp::detail::safetensors::replacement_file other("save", file.path().parent_path() / "other");
  lp::save(file.path(), lp::named("w", 1));
  other.commit();
  CHECK(file.files_in_folder() == 2);
}

TEST_CASE("no flipped bit and no zeroed tail loads as other values") {
  const test::temporary_file file;
  const auto saved = test::random(79).values<float>(9);
  lp::save(file.path(), lp::named("w", saved), lp::named("steps", 3));
  const std::string whole = file.read();
  const std::size_t data = whole.size() - 40;
  const auto is_refused = [&](const std::string& bytes) {
    file.write(bytes);
    std::vector<float> w(9);
    int steps = 0;
    const bool threw = test::error_of([&] {
                         lp::load(file.path(), lp::named("w", w), lp::named("steps", steps));
                       }) != "nothing was thrown";
    REQUIRE((threw ? w == std::vector<float>(9) && steps == 0 : w == saved && steps == 3));
    return threw;
  };
  for (std::size_t bit = 0; bit < 8 * whole.size(); ++bit) {
    std::string bytes = whole;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ (1 << bit % 8));
    REQUIRE((is_refused(bytes) || bit / 8 < data));
  }
  CHECK(is_refused(whole.substr(0, data + 20) + std::string(20, '\0')));

  // A damaged name must not pass for a tensor that is missing, and may start afresh.
  std::string renamed = whole;
  renamed[whole.rfind("\"steps\"") + 1] = 'r';
  file.write(renamed);
  std::vector<float> w(9);
  CHECK_REFUSED("the header is damaged: 'rteps'", lp::load(file.path(), lp::named("w", w)));
}

TEST_CASE("a value that its target cannot hold is refused") {
  const test::temporary_file file;
  const auto refuses = [&](auto stored, auto target) {
    lp::save(file.path(), lp::named("w", stored));
    CHECK_REFUSED("'w' holds a value that is out of range",
                  lp::load(file.path(), lp::named("w", target)));
  };
  refuses(1e6F, lp::half());
  refuses(-1e300, 0.0F);
  refuses(3.4e38F, lp::bfloat16());
  refuses(lp::half(500), lp::float8_e4m3fn());
  refuses(test::infinity, lp::float8_e4m3fn());

  lp::half kept{};
  lp::load(file.path(), lp::named("w", kept));
  CHECK(kept == test::infinity);
}

TEST_CASE("16-bit values load into another type as they are cast") {
  check_loads_as_cast<lp::half, float>();
  check_loads_as_cast<lp::half, lp::bfloat16>();
  check_loads_as_cast<lp::bfloat16, float>();
  check_loads_as_cast<lp::bfloat16, lp::half>();
}

TEST_CASE("one overflow in a long tensor is refused, but not a large sum or a stored infinity") {
  const test::temporary_file file;
  constexpr std::size_t size = 300'001;
  std::vector<lp::bfloat16> loaded(size);
  for (const std::size_t place : {std::size_t{0}, size / 2, size - 1}) {
    std::vector<float> stored(size, 0x1p127F);
    stored[place] = -test::infinity;
    lp::save(file.path(), lp::named("w", stored));
    lp::load(file.path(), lp::named("w", loaded));
    CHECK(std::ranges::equal(loaded, stored, {}, [](lp::bfloat16 x) { return float{x}; }));

    stored.assign(size, 1);
    stored[place] = std::numeric_limits<float>::max();
    lp::save(file.path(), lp::named("w", stored));
    CHECK_REFUSED("out of range for BF16", lp::load(file.path(), lp::named("w", loaded)));
    CHECK(float{loaded[1]} == 0x1p127F);
  }
}

TEST_CASE("a checksum depends neither on the lengths of its pieces nor on their alignment") {
  using lp::detail::safetensors::crc32_sum;
  std::vector<std::byte> bytes(400);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i * i % 251);
  for (std::size_t split = 0; split <= bytes.size(); ++split) {
    crc32_sum sum;
    sum.add(bytes.data(), split);
    sum.add(bytes.data() + split, bytes.size() - split);
    CHECK(sum.text() == "3792dada");  // from zlib
  }
}

TEST_CASE("two stored tensors go into one array only where they agree") {
  const test::temporary_file file;
  std::vector<float> whole = test::random(80).values<float>(100'000);
  std::vector<double> tail(whole.begin() + 7, whole.end());
  std::vector<float> w(whole.size());
  const auto load = [&] {
    lp::save(file.path(), lp::named("whole", whole), lp::named("tail", tail));
    lp::load(file.path(), lp::named("tail", lp::view(&w[7], tail.size())), lp::named("whole", w));
  };
  tail.back() += 1;
  CHECK_REFUSED("'whole' and 'tail' differ in the file, but share their memory", load());
  CHECK(w[0] == 0);
  tail.back() = whole.back();
  load();
  CHECK((w == whole));
}

TEST_CASE("a save keeps a link and the permissions, and names a bad place") {
  namespace fs = std::filesystem;
  const test::temporary_file file;
  const fs::path link = file.path().parent_path() / "latest";
  file.write("old");
  fs::permissions(file.path(), fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink(file.path(), link);
  lp::save(link, lp::named("w", 1));
  CHECK(lp::list_tensors(file.path()).contains("w"));
  CHECK((fs::status(file.path()).permissions() & fs::perms::others_read) == fs::perms::none);

  fs::remove(link);
  fs::create_symlink("not yet", link);
  lp::save(link, lp::named("w", 1));
  CHECK((fs::is_symlink(link) && fs::is_regular_file(link.parent_path() / "not yet")));
  fs::remove(link);
  fs::create_symlink(link, link);
  CHECK_REFUSED("Too many levels", lp::save(link, lp::named("w", 1)));

  CHECK_REFUSED("not a regular file", lp::save(link.parent_path(), lp::named("w", 1)));
  CHECK_REFUSED("No such file", lp::save(link.parent_path() / "no" / "w", lp::named("w", 1)));
}
