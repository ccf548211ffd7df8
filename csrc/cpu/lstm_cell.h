// The LSTM cell for one token:  c = f * c + i * g,  h = o * tanh(c).
//
// A row of gates is i, f, g, o, each `hidden` wide. The running h, c, dh and dc are scratch rows,
// which are read and written in whole vectors.
#pragma once

#include "simd.h"

namespace iq::IQ_ISA {

// z: the gates before their activations. gates and cell, which backward needs, may be null.
inline void cell_forward(int64_t hidden, const float* z, float* h, float* c, float* y, float* gates,
                         float* cell) {
  for_vectors(
      hidden, IQ_VECTOR_BODY(j, n) {
        const Vec i = sigmoid(load(z + j, n));
        const Vec f = sigmoid(load(z + hidden + j, n));
        const Vec g = tanh(load(z + 2 * hidden + j, n));
        const Vec o = sigmoid(load(z + 3 * hidden + j, n));
        const Vec next_c = f * load(c + j) + i * g;
        store(c + j, next_c);
        store(h + j, o);
        if (!gates) return;
        store(gates + j, i, n);
        store(gates + hidden + j, f, n);
        store(gates + 2 * hidden + j, g, n);
        store(gates + 3 * hidden + j, o, n);
        store(cell + j, next_c, n);
      });
  // A loop of its own: one chain through two tanh is too long for a core to overlap with the next.
  for_vectors(
      hidden, IQ_VECTOR_BODY(j, n) {
        const Vec next_h = load(h + j) * tanh(load(c + j));
        store(h + j, next_h);
        store(y + j, next_h, n);
      });
}

// Writes dz and the token's h, and takes dc one step back. previous_cell, dy and h may be null.
inline void cell_backward(int64_t hidden, const float* gates, const float* cell,
                          const float* previous_cell, const float* dy, const float* dh, float* dc,
                          float* dz, float* h) {
  for_vectors(
      hidden, IQ_VECTOR_BODY(j, n) {
        const Vec i = load(gates + j, n);
        const Vec f = load(gates + hidden + j, n);
        const Vec g = load(gates + 2 * hidden + j, n);
        const Vec o = load(gates + 3 * hidden + j, n);
        const Vec previous_c = previous_cell ? load(previous_cell + j, n) : Vec{};
        const Vec tanh_c = tanh(load(cell + j, n));
        const Vec d_h = dy ? load(dh + j) + load(dy + j, n) : load(dh + j);
        const Vec d_c = load(dc + j) + d_h * o * (1 - tanh_c * tanh_c);
        store(dz + j, d_c * g * i * (1 - i), n);
        store(dz + hidden + j, d_c * previous_c * f * (1 - f), n);
        store(dz + 2 * hidden + j, d_c * i * (1 - g * g), n);
        store(dz + 3 * hidden + j, d_h * tanh_c * o * (1 - o), n);
        store(dc + j, d_c * f);
        if (h) store(h + j, o * tanh_c, n);
      });
}

}  // namespace iq::IQ_ISA
