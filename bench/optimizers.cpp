// Each rule under the presets that differ to an optimizer, and AdamW under each update and state.
#include "optimizers.hpp"

namespace bench {
namespace {

template <class Update, class State>
struct bf16_with : lp::mixed_bf16 {
  using update = Update;
  using state = State;
};

template <class Rule>
void enter_presets(const std::string& rule, const table_row& of_mixed_bf16 = {},
                   const table_row& of_pure_bf16 = {}, int64_t rows = 1 << 13,
                   int64_t columns = 1 << 12) {
  enter_rule<lp::fp32, Rule>(rule, "fp32", {{}, rows, columns});
  enter_rule<lp::mixed_fp16, Rule>(rule, "mixed_fp16", {{}, rows, columns});
  enter_rule<lp::mixed_bf16, Rule>(rule, "mixed_bf16", {of_mixed_bf16, rows, columns});
  enter_rule<lp::pure_bf16, Rule>(rule, "pure_bf16", {of_pure_bf16, rows, columns});
}

template <class Update, class State>
void enter_adamw_in_bf16(const std::string& work, const std::string& policy) {
  enter_rule<bf16_with<Update, State>, lp::adamw>("adamw", policy, {{work, policy}});
}

const entries optimizer_entries([] {
  const std::string with = "adamw with masters";
  const std::string without = "adamw without masters";
  enter_presets<lp::adamw>("adamw", {with, "master_copy"}, {without, "pure_bf16"});
  enter_adamw_in_bf16<lp::split_master, float>(with, "split_master");
  enter_adamw_in_bf16<lp::kahan, lp::bfloat16>(without, "kahan");
  enter_adamw_in_bf16<lp::stochastic_update, lp::block8>(without, "block8");
  enter_adamw_in_bf16<lp::direct_update, float>(without, "direct_update");
  enter_presets<lp::adafactor>("adafactor", {"adafactor with masters", "master_copy"});
  enter({"optimizer adamw", "1000x16x16", "mixed_bf16"},
        {"adamw over 1000 tensors of 256", "master_copy"},
        optimizer_step<lp::mixed_bf16, lp::adamw>(1000, 16, 16));
  enter_presets<lp::adam>("adam");
  enter_presets<lp::sgd>("sgd");
  enter_presets<lp::muon>("muon", {}, {}, 1536, 576);  // Its work grows with the cube of the side.
});

}  // namespace
}  // namespace bench
