#include <array>
#include <charconv>
#include <cstdio>
#include <iomanip>
#include <limits>
#include <locale>
#include <random>
#include <sstream>
#include <string>
#include <vector>

#include "lowprec/std_format.hpp"
#include "support/oracle.hpp"

namespace {

template <class T, class... Style>
std::string text_of(T x, Style... style) {
  std::array<char, 200> text{};
  return {text.data(), to_chars(text.data(), text.data() + text.size(), x, style...).ptr};
}

// NaN if it is refused.
template <class T>
double parsed(const std::string& text, std::chars_format style = std::chars_format::general) {
  T x{};
  const auto [end, error] = from_chars(text.data(), text.data() + text.size(), x, style);
  return error == std::errc{} && end == text.data() + text.size() ? double{x} : std::nan("");
}

template <class... Items>
std::string streamed(const Items&... items) {
  std::ostringstream out;
  (out << ... << items);
  return out.str();
}

std::string printed_by_mpfr(const char* format, int digits, mpfr_rnd_t mode, mpfr_srcptr x) {
  std::array<char, 400> text{};
  mpfr_snprintf(text.data(), text.size(), format, digits, mode, x);
  return text.data();
}

struct continental : std::numpunct<char> {
  char do_decimal_point() const override { return ','; }
  char do_thousands_sep() const override { return '.'; }
  std::string do_grouping() const override { return "\3"; }
};

}  // namespace

TEST_CASE_TEMPLATE("every value survives text, which no fewer digits would", T, ALL_TYPES) {
  test::verdicts verdicts(test::facts_of<T>());
  std::stringstream stream;
  for (const T x : test::values_to_try<T>(sizeof(T) == 2 ? 65536 : 2000)) {
    verdicts.about("text", x);
    verdicts.expect(parsed<T>(text_of(x)), x);
    verdicts.expect(parsed<T>(text_of(x, std::chars_format::hex), std::chars_format::hex), x);
    T read{};
    stream << x << ' ';
    verdicts.expect(stream >> read ? double{read} : 0.1, x);

    const std::string scientific = text_of(x, std::chars_format::scientific);
    verdicts.expect(parsed<T>(scientific), x);
    if (scientific.find('.') == std::string::npos) continue;
    const auto decimals = static_cast<int>(scientific.find('e') - scientific.find('.') - 1);
    for (const mpfr_rnd_t mode : {MPFR_RNDD, MPFR_RNDU}) {
      verdicts.expect(parsed<T>(printed_by_mpfr("%.*R*e", decimals - 1, mode, test::real(x))) == x,
                      false);
    }
  }
}

TEST_CASE_TEMPLATE("text beside a value or a tie rounds once", T, ALL_TYPES) {
  constexpr test::format_facts facts = test::facts_of<T>();
  test::verdicts verdicts(facts);
  for (const double x : test::values_to_try<T>(256)) {
    if (!(std::abs(x) < facts.largest) || x == 0) continue;
    for (int place = 0; place < 6; ++place) {
      test::real exact(x + std::copysign(place < 3 ? 0 : facts.gap(x) / 2, x));
      mpfr_add_d(exact, exact, (place % 3 - 1) * x * 0x1p-200, MPFR_RNDN);
      const std::string decimal = printed_by_mpfr("%.*R*e", 200, MPFR_RNDN, exact);
      std::string hex = printed_by_mpfr("%.*R*a", 80, MPFR_RNDN, exact);
      hex.erase(hex.find("0x"), 2);
      verdicts.about("parsing", x, place);
      verdicts.judge(parsed<T>(decimal), exact, test::nearest_even);
      verdicts.judge(parsed<T>(hex, std::chars_format::hex), exact, test::nearest_even);
      verdicts.judge(parsed<lp::rounded<T, lp::downward>>(decimal), exact, test::nearest_even);
    }
  }
}

TEST_CASE("text is short, and keeps its exponent") {
  CHECK(text_of(lp::half(0.1)) == "0.1");
  CHECK(text_of(lp::half(65504)) == "65504");
  CHECK(text_of(lp::bfloat16(10000)) == "9984");
  CHECK(text_of(lp::bfloat16(-1e-6)) == "-1e-06");
  CHECK(text_of(lp::bfloat16(1e-6), std::chars_format::fixed) == "0.000001");
  CHECK(text_of(lp::half(0.1), std::chars_format::fixed, 8) == "0.09997559");
  CHECK(text_of(lp::float6_e2m3fn(7.5)) == "7.5");
  CHECK(streamed(lp::bfloat16(1e-6)) == "1e-06");
  CHECK(streamed(std::setprecision(3), lp::bfloat16(1e-6)) == "9.98e-07");
  CHECK(streamed(std::fixed, lp::half(0.1)) == "0.099976");
  CHECK(streamed(std::setw(6), std::showpos, lp::half(0.1), ' ', 1.0 / 3) == "  +0.1 +0.333333");

  std::array<char, 2> small{};
  CHECK(to_chars(small.begin(), small.end(), lp::half(0.1)).ec == std::errc::value_too_large);
}

TEST_CASE("what a format cannot hold is refused, and changes nothing") {
  const auto error_of = [](std::string_view text, auto x) {
    const auto before = x.bits();
    const std::errc error = from_chars(text.data(), text.data() + text.size(), x).ec;
    CHECK(x.bits() == before);
    return error;
  };
  for (const char* text : {"65520", "1e-8", "1e999", "-1e-999"}) {
    CHECK(error_of(text, lp::half(1)) == std::errc::result_out_of_range);
  }
  for (const char* text : {"7", "inf", "nan"}) {
    CHECK(error_of(text, lp::float4_e2m1fn(1)) == std::errc::result_out_of_range);
  }
  CHECK(error_of("-1", lp::float8_e8m0fnu(1)) == std::errc::result_out_of_range);
  CHECK(error_of("x", lp::half(1)) == std::errc::invalid_argument);
  CHECK(parsed<lp::half>("65519.999999999999999999999") == 65504);
  CHECK(parsed<lp::float8_e4m3fn>("0099.99999999999999999999") == 96);
  CHECK(parsed<lp::float8_e4m3fn>("0100.00000000000000000001") == 104);
}

// Each case is spelt out, because libraries differ: libc++ reads on through letters, and fails on
// a float that underflows.
TEST_CASE("streams read as libstdc++ reads floats") {
  constexpr auto good = std::ios_base::goodbit;
  constexpr auto ended = std::ios_base::eofbit;
  constexpr auto failed = std::ios_base::failbit;
  constexpr float largest = std::numeric_limits<float>::max();
  const std::string zeros(400, '0');
  const struct {
    std::string text;
    float value;
    std::ios_base::iostate state;
    int next;
  } cases[] = {
      {"0." + zeros + "1", 0, ended, EOF}, {"1" + zeros + "e-1", largest, ended | failed, EOF},
      {" +1.5,2", 1.5, good, ','},         {"-.5E1x", -5, good, 'x'},
      {"1e", 0, ended | failed, EOF},      {"abc", 0, failed, 'a'},
      {"", 9, ended | failed, EOF},        {"1e999", largest, ended | failed, EOF},
      {"-1e-999", 0, ended, EOF},          {"3.", 3, ended, EOF},
      {"-", 0, ended | failed, EOF},       {"1e+2 ", 100, good, ' '}};
  for (const auto& each : cases) {
    const auto check_as = [&](auto x) {
      std::istringstream in(each.text);
      in >> x;
      INFO(each.text);
      CHECK(x == each.value);
      CHECK(in.rdstate() == each.state);
      CHECK(in.rdbuf()->sgetc() == each.next);
    };
    check_as(lp::rounded<float>(9));
#if defined(__GLIBCXX__)
    check_as(9.0F);
#endif
  }

  lp::half x{};
  std::stringstream local;
  local.imbue({local.getloc(), new continental});
  local << lp::half(1000.5);
  CHECK(local.str() == "1.000,5");
  local >> x;
  CHECK(x == 1000.5F);
  std::wistringstream(L"-Infinity") >> x;
  CHECK(x == -test::infinity);
}

#if defined(__cpp_lib_format)
TEST_CASE("std::format") {
  CHECK(std::format("{} {:.>+6}", lp::half(0.1), lp::rounded<lp::bfloat16>(0.3)) == "0.1 ..+0.3");
  CHECK(std::format("{:.4} {:e}", lp::half(0.1), lp::bfloat16(1e-6)) == "0.09998 9.983778e-07");
  CHECK(std::format(L"{:{}}", lp::half(0.1), 4) == L" 0.1");
}
#endif

#if defined(__GLIBCXX__)
TEST_CASE("the parser of doubles accepts and refuses what the standard library's does") {
  std::mt19937 random(3);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same in every run
  const char* const pieces[] = {
      "-",   "+", ".",  "0",  "00", "1", "7", "25",  "1234567890123456789012345",
      "e",   "E", "e-", "e+", "p",  "A", "x", "inf", "INITY",
      "NaN", "(", ")",  " "};
  int wrong = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::string text;
    for (auto count = random() % 6; count > 0; --count)
      text += pieces[random() % std::size(pieces)];
    using enum std::chars_format;
    const auto style = std::array{general, fixed, scientific, hex}[random() % 4];
    const char* const end = text.data() + text.size();
    double ours = 5;
    double theirs = 5;
    const bool same = lp::detail::double_parser::parse(text.data(), end, ours, style) ==
                      std::from_chars(text.data(), end, theirs, style);
    if (same && (ours == theirs || (std::isnan(ours) && std::isnan(theirs)))) continue;
    if (++wrong < 5) MESSAGE(text, " in style ", static_cast<int>(style));
  }
  CHECK(wrong == 0);
}
#endif
