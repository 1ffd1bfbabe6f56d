// FlashAttention-2's loops, over the micro-kernels of GEMM.
//
//   product                      A, row-major    B, in panels
//   scores = q k^T               q               k as lines
//   y = weights v                weights         v as steps
//   d_weights = dy v^T           dy              v as lines
//   dq = d_scores k              d_scores        k as steps
//   dk^T += q^T d_scores         q transposed    d_scores, with the rows as steps
//   dv^T += dy^T weights         dy transposed   weights, with the rows as steps
#pragma once

#include <algorithm>
#include <cstddef>

#include "lowprec/cpu/attention/group.hpp"

namespace lowprec::detail::cpu::attention {

// One thread's scratch, and the steps that it can take for any group.
class worker {
 public:
  // `most_keys` is the most that any strip sees.
  worker(const call& work, index_t most_keys, std::byte* memory)
      : work_(work), code_(work.code), sizes_(*code_.products->spec) {
    arrays_in arrays(memory);
    const index_t widest = sizes_.padded(larger(work.k.width(), work.v.width()));
    const index_t rows = max_block_rows * sizes_.dwords(widest);
    const index_t scores =
        max_strip_rows *
        unit_sizes::stride_for(work.is_backward ? most_keys : smaller(most_keys, tile_keys));
    rows_ = arrays.take(rows);
    outputs_ = sizes_.row_major(arrays.take(piece_keys * widest), widest);
    scores_ = arrays.take(scores);
    if (work.is_backward) dy_ = arrays.take(rows), d_weights_ = arrays.take(scores);
    bytes_ = arrays.bytes();
  }

  index_t bytes() const { return bytes_; }

  // Takes all the steps below for one group, and meanwhile fetches the start of the `next`, if any.
  void run_whole(const group& g, const group* next, std::byte* memory) {
    const packed_keys packed(work_, sizes_, g.keys.size(), memory);
    for (index_t piece = 0; piece < g.pieces(); ++piece) pack(g, packed, piece);
    whole_ = &g, next_ = next;
    const index_t sums = g.rows * work_.v.width() / sizes_.lanes;
    if (next != nullptr) {
      const range keys{0, smaller(next->keys.size(), most_prefetched_keys)};
      prefetch(beside_outputs_.a, key_rows(*next, work_.k, false), keys, sums);
      prefetch(beside_outputs_.b, key_rows(*next, work_.v, false), keys, sums);
    }
    for (index_t block = 0; block < g.blocks(); ++block) {
      if (!work_.is_backward) {
        forward(g, packed, block);
        continue;
      }
      if (block == larger(g.blocks() - 2, 0)) {
        const range keys{0, smaller(g.keys.size(), most_prefetched_keys)};
        prefetch(beside_terms_.a, key_rows(g, work_.dk, false), keys, 8 * keys.size());
        prefetch(beside_terms_.b, key_rows(g, work_.dv, false), keys, 8 * keys.size());
      }
      backward(g, packed, block, memory + packed.bytes);
      for (const bool to_keys : {true, false})
        add_terms(g, packed, block, memory + packed.bytes, {0, g.pieces()}, to_keys);
    }
    whole_ = nullptr;
  }

  // It leaves out the keys that no query sees.
  void pack(const group& g, const packed_keys& packed, index_t piece) {
    const range keys = within(g.seen_by(work_, sizes_, {0, g.rows}),
                              {piece * piece_keys, (piece + 1) * piece_keys});
    if (keys.size() <= 0) return;
    pack_side(key_rows(g, work_.k, true), keys, g.keys.size(), packed.k);
    pack_side(key_rows(g, work_.v, false), keys, g.keys.size(), packed.v);
  }

  [[gnu::noinline]] void forward(const group& g, const packed_keys& packed, index_t block) {
    const head_rows q = query_rows(g, work_.q, true);
    const head_rows y = query_rows(g, work_.y, false);
    const head_rows statistics = query_rows(g, work_.statistics, false);
    const range rows = g.block(block);
    if (rows.size() == 0) return;
    const range seen = begin_strip(g, rows);
    code_.read(q, rows, strip_.rows, rows_, stride_of(q));
    const index_t sums = rows.size() * seen.size() / sizes_.lanes;
    prefetch_after(beside_scores_.a, work_.q, rows, sums);
    prefetch(beside_scores_.b, y, rows, sums);
    prefetch(beside_scores_.c, statistics, rows, sums);
    for (index_t key = seen.begin; key < seen.end; key += tile_keys) {
      find_scores(rows_, packed, seen.piece(key, tile_keys));
      code_.softmax(strip_, key == seen.begin, outputs_, y.width);
      multiply_by_steps(packed.v, y.width, key != seen.begin);
    }
    code_.write(y, rows, outputs_, strip_.factors, false);
    statistics.for_each(rows, [&](index_t i, index_t position, index_t head) {
      auto* const own = statistics.at<float>(position, head);
      own[0] = strip_.largest[i], own[1] = strip_.sums[i];
    });
  }

  // Writes a block's dq, and leaves its `block_terms` in `memory`. Each gradient needs a sum over
  // its whole row, so a strip has all of its keys at once.
  [[gnu::noinline]] void backward(const group& g, const packed_keys& packed, index_t block,
                                  std::byte* memory) {
    const head_rows q = query_rows(g, work_.q, true);
    const head_rows dy = query_rows(g, work_.y, false);
    const head_rows dq = query_rows(g, work_.dq, true);
    const head_rows statistics = query_rows(g, work_.statistics, false);
    const range all = g.block(block);
    const range block_keys = g.seen_by(work_, sizes_, all);
    const block_terms terms(work_, sizes_, all.size(), block_keys, memory);
    read_both_ways(q, all, rows_, terms.q);
    read_both_ways(dy, all, dy_, terms.dy);
    const index_t sums = all.size() * block_keys.size() / sizes_.lanes;
    prefetch_after(beside_scores_.a, work_.q, all, 2 * sums);
    prefetch_after(beside_scores_.b, work_.y, all, 2 * sums);
    prefetch(beside_scores_.c, dq, all, sums);
    prefetch_after(beside_outputs_.c, work_.statistics, all, sums);

    for (index_t first = 0; first < all.size(); first += max_strip_rows) {
      const range rows = all.piece(all.begin + first, max_strip_rows);
      const range seen = begin_strip(g, rows);
      statistics.for_each(rows, [&](index_t i, index_t position, index_t head) {
        const auto* const own = statistics.at<const float>(position, head);
        strip_.largest[i] = own[0], strip_.sums[i] = own[1];
      });
      find_scores(rows_ + first * stride_of(q), packed, seen);
      const panels d_weights = sizes_.row_major(d_weights_, strip_.scores.step_stride, seen.begin);
      multiply({dy_ + first * stride_of(dy), stride_of(dy), strip_.rows, sizes_.depth(dy.width)},
               packed.v.as_lines, d_weights, seen, false, beside_scores_);
      const index_t step = sizes_.dwords(first);
      code_.softmax_backward(
          strip_, {d_weights, packed.k.as_steps, work_.scale, q.width, block_keys,
                   terms.weights.from_step(step), terms.d_scores.from_step(step), outputs_});
      multiply_by_steps(packed.k, q.width, true);
      code_.write(dq, rows, outputs_, nullptr, work_.adds);
    }
    // A matrix unit multiplies more steps than the block has rows.
    for (const panels& each : {terms.weights, terms.d_scores}) {
      for (index_t step = sizes_.dwords(round_up(all.size(), 2));
           step < sizes_.dwords(sizes_.depth(all.size())); ++step)
        std::fill_n(each.at(block_keys.begin, step), block_keys.size(), 0);
    }
  }

  // Adds a block's terms to some pieces of dk or of dv, and after the last block writes those.
  [[gnu::noinline]] void add_terms(const group& g, const packed_keys& packed, index_t block,
                                   std::byte* memory, range pieces, bool to_keys) {
    const range rows = g.block(block);
    const range seen = g.seen_by(work_, sizes_, rows);
    const block_terms terms(work_, sizes_, rows.size(), seen, memory);
    const panels& sums = to_keys ? packed.k.sums : packed.v.sums;
    const head_rows target = key_rows(g, to_keys ? work_.dk : work_.dv, to_keys);
    const range keys{pieces.begin * piece_keys, pieces.end * piece_keys};
    if (block == 0) std::fill(sums.at(keys.begin, 0), sums.at(keys.end, 0), 0);
    multiply(to_keys ? terms.q : terms.dy, to_keys ? terms.d_scores : terms.weights, sums,
             within(seen, keys), true, beside_terms_);
    if (block + 1 < g.blocks()) return;
    for (index_t number = pieces.begin; number < pieces.end; ++number) {
      const range piece = g.piece(number);
      for (index_t key = piece.begin; key < piece.end; key += sizes_.nr) {
        code_.transpose(sums.at(key, 0), sizes_.nr, target.width,
                        piece.piece(key, sizes_.nr).size(), outputs_.at(0, key - piece.begin),
                        outputs_.step_stride);
      }
      code_.write(target, piece, outputs_, nullptr, work_.adds);
    }
  }

  // Another core has written them. They arrive during the next `add_terms`.
  void prefetch_terms(const group& g, index_t block, std::byte* memory, index_t piece,
                      bool to_keys) {
    const range seen = g.seen_by(work_, sizes_, g.block(block));
    const range keys = within(seen, g.piece(piece));
    if (keys.size() <= 0) return;
    const block_terms terms(work_, sizes_, g.block(block).size(), seen, memory);
    const left_operand& a = to_keys ? terms.q : terms.dy;
    const panels& b = to_keys ? terms.d_scores : terms.weights;
    const index_t steps = sizes_.dwords(a.depth);
    const index_t sums = ceil_div(a.rows * keys.size() * 3 / 4, sizes_.lanes) + 1;
    beside_terms_.a.start(a.data, dword_bytes,
                          {0, larger(a.rows * a.stride, steps * a.step_stride), 0, 1}, sums);
    beside_terms_.b.start(b.at(keys.begin, 0), dword_bytes, {0, keys.size(), b.step_stride, steps},
                          sums);
  }

 private:
  // A forward takes so many keys at once, so that its scores stay in L2.
  static constexpr index_t tile_keys = 512;
  // So many steps of a panel of B stay in L1.
  static constexpr index_t max_steps = 128;

  // More would leave L2 before their turn, and a longer group's work dwarfs its misses.
  static constexpr index_t most_prefetched_keys = 512;

  static range within(range a, range b) {
    return {larger(a.begin, b.begin), smaller(a.end, b.end)};
  }

  index_t stride_of(const head_rows& heads) const {
    return sizes_.dwords(sizes_.padded(heads.width));
  }

  const float* angles_of(index_t position, bool turns) const {
    const float* const table = work_.options.rotary.data();
    return turns && table != nullptr ? table + position * work_.k.width() : nullptr;
  }

  head_rows query_rows(const group& g, const head_array& array, bool turns) const {
    head_rows rows = array.rows(g.sequence, g.queries.begin, g.key_head, work_.group_heads);
    if (g.rows > 0)
      rows.angles = angles_of(work_.options.first_query + g.queries.begin - g.keys.begin, turns);
    return rows;
  }

  head_rows key_rows(const group& g, const head_array& array, bool turns) const {
    head_rows rows = array.rows(g.sequence, g.keys.begin, g.key_head, 1);
    rows.angles = angles_of(0, turns), rows.padding = padding_of(g);
    return rows;
  }

  const std::uint8_t* padding_of(const group& g) const {
    const std::uint8_t* const padding = work_.mask.padding_of(g.sequence);
    return padding == nullptr ? nullptr : padding + g.keys.begin;
  }

  // Spreads the fetching of some rows over so many registers of sums. If each head's positions lie
  // together instead, the hardware follows them by itself.
  static void prefetch(prefetcher& ahead, const head_rows& heads, range rows, index_t sums) {
    const index_t length = (heads.heads - 1) * heads.head_stride + heads.head_bytes;
    if (sums == 0 || heads.head_stride < 0 || length > heads.position_stride) return;
    const index_t first = rows.begin / heads.heads;
    ahead.start(heads.at<std::byte>(first, 0), 1,
                {0, length, heads.position_stride, ceil_div(rows.end, heads.heads) - first}, sums);
  }

  // The same for the queries that this thread takes after these, if it knows them.
  void prefetch_after(prefetcher& ahead, const head_array& array, range rows, index_t sums) const {
    if (whole_ == nullptr) return;
    const bool is_last = rows.end == whole_->rows;
    const group* const g = is_last ? next_ : whole_;
    if (g == nullptr) return;
    prefetch(ahead, query_rows(*g, array, false),
             range{0, g->rows}.piece(is_last ? 0 : rows.end, g->block_rows), sums);
  }

  void pack_side(const head_rows& heads, range keys, index_t all_keys, const packed_side& side) {
    const index_t stride = stride_of(heads);
    code_.read(heads, {keys.begin, smaller(keys.end, all_keys)}, keys.size(), rows_, stride);
    if (side.as_steps.data != nullptr)
      code_.interleave(rows_, stride, keys.size(),
                       side.as_steps.from_step(sizes_.dwords(keys.begin)));
    if (side.as_lines.data == nullptr) return;
    for (index_t key = keys.begin; key < keys.end;) {
      const range some = keys.piece(key, side.as_lines.lines_left_in_panel(key));
      code_.transpose(rows_ + (key - keys.begin) * stride, stride, some.size(), stride,
                      side.as_lines.at(key, 0), sizes_.nr);
      key = some.end;
    }
  }

  void read_both_ways(const head_rows& heads, range rows, dword* plain,
                      const left_operand& transposed) {
    const index_t count = sizes_.is_matrix ? sizes_.padded(rows.size()) : round_up(rows.size(), 2);
    const index_t columns = sizes_.padded(heads.width);
    code_.read(heads, rows, count, plain, stride_of(heads));
    const panels steps = sizes_.is_matrix
                             ? sizes_.row_major(outputs_.data, columns)
                             : sizes_.row_major(transposed.data, transposed.step_stride);
    code_.interleave(plain, stride_of(heads), count, steps);
    if (sizes_.is_matrix)
      code_.transpose(steps.data, columns, sizes_.dwords(count), columns, transposed.data,
                      transposed.stride);
  }

  // Returns the keys that the strip sees.
  range begin_strip(const group& g, range rows) {
    strip& s = strip_;
    s.rows = round_up(rows.size(), 2);
    s.padding = padding_of(g), s.all_keys = g.keys.size();
    s.dropout = &work_.dropout;
    s.seen[s.rows - 1] = {0, 0}, s.noise_offsets[s.rows - 1] = 0;
    s.largest[s.rows - 1] = s.sums[s.rows - 1] = 0;
    // Dropout numbers the scores by sequences, heads, queries and keys.
    const index_t first_head = (g.sequence * work_.key_heads + g.key_head) * work_.group_heads;
    query_rows(g, work_.q, false).for_each(rows, [&](index_t i, index_t position, index_t head) {
      s.seen[i] = i > 0 && head > 0 ? s.seen[i - 1] : g.seen_by(work_, position);
      if (work_.options.dropout > 0)
        s.noise_offsets[i] =
            ((first_head + head) * work_.queries + g.queries.begin + position) * work_.keys +
            g.keys.begin;
    });
    return g.seen_by(work_, sizes_, rows);
  }

  void find_scores(dword* queries, const packed_keys& packed, range keys) {
    const index_t width = work_.q.width();
    strip_.keys = keys;
    strip_.scores = sizes_.row_major(scores_, unit_sizes::stride_for(keys.size()), keys.begin);
    multiply({queries, sizes_.dwords(sizes_.padded(width)), strip_.rows, sizes_.depth(width)},
             packed.k.as_lines, strip_.scores, keys, false, beside_scores_, &work_.scale);
  }

  // The outputs are what the softmax has left in place of the scores, times the keys or the values.
  void multiply_by_steps(const packed_side& side, index_t width, bool adds) {
    multiply({scores_, strip_.scores.step_stride, strip_.rows, strip_.keys.size()},
             side.as_steps.from_step(sizes_.dwords(strip_.keys.begin)), outputs_, {0, width}, adds,
             beside_outputs_);
  }

  // Some lines of C = A B. If both B and C are in panels, those start at the same lines.
  [[gnu::noinline]] void multiply(const left_operand& a, const panels& b, const panels& c,
                                  range lines, bool adds, prefetchers& ahead,
                                  const float* alpha = nullptr) {
    static constexpr float no_bias[max_nr] = {};
    const std::byte* a_rows[max_strip_rows];
    direct_rows scaled;
    for (index_t row = 0; row < a.rows; row += max_strip_rows) {
      const index_t rows = smaller(a.rows - row, max_strip_rows);
      // A tile reads past the last row, but stores nothing there.
      list_evenly(reinterpret_cast<const std::byte*>(a.data + row * a.stride),
                  a.stride * dword_bytes, smaller(rows + max_tile_rows, max_strip_rows), 0, a_rows);
      if (alpha != nullptr) {
        list_evenly(reinterpret_cast<std::byte*>(c.at(lines.begin, row)),
                    c.step_stride * dword_bytes, rows, 0, scaled.rows);
        scaled.type = stored_type::f32, scaled.alpha = *alpha, scaled.bias = no_bias;
      }
      for (index_t k = 0; k < a.depth; k += max_steps * sizes_.kr) {
        const index_t step = sizes_.dwords(k);
        const segment part{0, smaller(a.depth - k, max_steps * sizes_.kr),
                           step * a.step_stride * dword_bytes};
        const bool scales = alpha != nullptr && k + part.length == a.depth;
        for (index_t line = lines.begin; line < lines.end;) {
          const index_t count = smaller(lines.end - line, sizes_.nr - (line & (sizes_.nr - 1)));
          scaled.offset = (line - lines.begin) * dword_bytes;
          code_.products->multiply({a_rows,
                                    {&part, 1},
                                    rows,
                                    b.at(line, step),
                                    b.step_stride,
                                    {c.floats_at(line, row),
                                     c.step_stride,
                                     adds || k > 0,
                                     {0, count},
                                     scales ? &scaled : nullptr},
                                    &ahead,
                                    a.step_stride * dword_bytes});
          line += count;
        }
      }
    }
  }

  const call& work_;
  const kernels& code_;
  unit_sizes sizes_;
  dword* rows_;  // of q, k or v
  dword* dy_ = nullptr;
  panels outputs_{};
  dword* scores_;
  dword* d_weights_ = nullptr;
  index_t bytes_;
  strip strip_;
  const group* whole_ = nullptr;
  const group* next_ = nullptr;
  // What each kind of product fetches as it runs.
  prefetchers beside_scores_, beside_outputs_, beside_terms_;
};

}  // namespace lowprec::detail::cpu::attention
