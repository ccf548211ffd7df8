// A weight matrix that streams from L2 at every step, and multiplies a tile of sixteen vectors.
//
// A block computes eight units' outputs. Its lanes split the vectors' elements and order their
// sums as in resident.cuh, and `Pack` lays the weights out in the same way. A "group" is four
// elements for each of those parts, and the block's warps take the groups in turn. For one group a
// lane loads three or four quads of weights, each a run of 512 bytes across its warp, and one quad
// of each vector, for 192 or 256 multiply-adds.
//
// A tile lies as [group][vector][element], so all of a lane's loads are at fixed offsets from one
// address. No vector's sums depend on the others, nor on its place in the tile.
#pragma once

#include "resident.cuh"

namespace iq {

constexpr int kTile = 16;
constexpr int kTileWarps = 8;
constexpr int kTileThreads = kTileWarps * kWarp;

// With kAhead, each group starts by fetching the next one's weights, which takes more registers.
template <int kWaysOf, int kSumsOf, bool kAhead>
struct Streamed {
  static constexpr int kWays = kWaysOf, kSums = kSumsOf;
  static constexpr int kGroup = 4 * kWays;

  // Where a vector's element lies in its tile.
  static IQ_DEVICE int index_of(int vector, int element) {
    return (element / kGroup * kTile + vector) * kGroup + element % kGroup;
  }

  // `packed` holds the weights of all blocks, and this one is number `block` among them.
  IQ_DEVICE Streamed(const float4* packed, int block, int groups)
      : weights(packed + block * groups * kSums * kWarp + lane_index()), groups(groups) {
    if (kAhead) fetch(warp_index());
  }

  // Adds this lane's part of the first `count` products, which are 4, 8 or all, to `sums`.
  IQ_DEVICE void multiply(const float4* tile, int count, float4 (&sums)[kTile]) {
    if (count == 4) return multiply<4>(tile, sums);
    if (count == 8) return multiply<8>(tile, sums);
    multiply<kTile>(tile, sums);
  }

 private:
  const float4* const weights;
  const int groups;
  float4 quads[kSums] = {};

  IQ_DEVICE void fetch(int group) {
    if (group >= groups) return;
#pragma unroll
    for (int k = 0; k < kSums; ++k) quads[k] = weights[(group * kSums + k) * kWarp];
  }

  // The fetched weights of element i, one for each sum.
  IQ_DEVICE float4 of_element(int i) const {
    if constexpr (kSums == 4) return quads[i];
    const float4 &a = quads[0], &b = quads[1], &c = quads[2];
    if (i == 0) return make_float4(a.x, a.y, a.z, 0.0f);
    if (i == 1) return make_float4(a.w, b.x, b.y, 0.0f);
    if (i == 2) return make_float4(b.z, b.w, c.x, 0.0f);
    return make_float4(c.y, c.z, c.w, 0.0f);
  }

  template <int kCount>
  IQ_DEVICE void multiply(const float4* tile, float4 (&sums)[kTile]) {
#pragma unroll 1
    for (int group = warp_index(); group < groups; group += kTileWarps) {
      if (!kAhead) fetch(group);
      const float4 w[] = {of_element(0), of_element(1), of_element(2), of_element(3)};
      if (kAhead) fetch(group + kTileWarps);
      const float4* const vectors = tile + group * kTile * kWays + part_of(threadIdx.x, kWays);
#pragma unroll
      for (int v = 0; v < kCount; ++v) {
        const float4 x = vectors[v * kWays];
        add_scaled(sums[v], x.x, w[0]);
        add_scaled(sums[v], x.y, w[1]);
        add_scaled(sums[v], x.z, w[2]);
        add_scaled(sums[v], x.w, w[3]);
      }
    }
  }
};

// Adds up the warps' shares of a tile's products, in shared memory and in a fixed order.
struct TileTotals {
  float shares[kTile][kTileWarps][kWarp];

  // `fold` adds up a vector's sums across the warp, to one number a lane. A barrier must follow.
  template <class Fold>
  IQ_DEVICE void share(const float4 (&sums)[kTile], int count, Fold fold) {
#pragma unroll
    for (int v = 0; v < kTile; ++v) {
      if ((v == 4 || v == 8) && v == count) break;
      shares[v][warp_index()][lane_index()] = fold(sums[v]);
    }
  }

  IQ_DEVICE float total(int vector) const {
    float sum = shares[vector][0][lane_index()];
#pragma unroll
    for (int warp = 1; warp < kTileWarps; ++warp) sum += shares[vector][warp][lane_index()];
    return sum;
  }
};

}  // namespace iq
