// The language's functions. docs/language.md gives their error bounds.

__device__ inline float exp_approx(float x) { return exp2_approx(x * 1.442695041f); }

__device__ inline float sigmoid(float x) { return reciprocal_approx(1.0f + exp_approx(-x)); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

// The hardware's tanh keeps 11 bits, too few once a soft cap multiplies it. Near zero the
// exponential form cancels, so the Taylor series takes over.
__device__ inline float tanh_approx(float x) {
  const float square = x * x;
  const float series =
      fmaf(fmaf(fmaf(62 / 2835.0f, square, -17 / 315.0f), square, 2 / 15.0f), square, -1 / 3.0f);
  const float far = fmaf(-2.0f, reciprocal_approx(1.0f + exp2_approx(x * 2.885390082f)), 1.0f);
  return square < 0.09f ? x * fmaf(series, square, 1.0f) : far;
}

// 0.5 * (1 + tanh(u)) is sigmoid(2 * u), which does not cancel for negative x.
__device__ inline float gelu_tanh(float x) {
  return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.5957691216f));
}

// The normal tail beyond |x| is exp(-x * x / 2) times a polynomial in 1 / (1 + 0.375 |x|), whose
// coefficients are a minimax fit. That takes half the instructions of erfcf.
__device__ inline float gelu_erf(float x) {
  constexpr float FIT[] = {0.0623081475f, -0.0367918797f, -0.114736959f, 0.125035509f,
                           0.0444478951f, 0.139034331f,   0.148235098f,  0.149676278f};
  const float u = reciprocal_approx(fmaf(fabsf(x), 0.375f, 1.0f));
  float sum = -0.0172084384f;
  UNROLL for (const float coefficient : FIT) sum = fmaf(sum, u, coefficient);
  const float tail = sum * u * exp2_approx(x * x * -0.7213475204f);
  return x * (x < 0 ? tail : 1.0f - tail);
}

// Integers follow NumPy: they wrap, division rounds down, and dividing by zero gives zero.
__device__ inline i64 floor_divide(i64 a, i64 b) {
  if (b == 0 || b == -1) return i64(u64(a) * u64(b));
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

__device__ inline i64 floor_remainder(i64 a, i64 b) {
  return b == 0 ? 0 : i64(u64(a) - u64(floor_divide(a, b)) * u64(b));
}

__device__ inline i64 shift_left(i64 a, i64 bits) { return u64(bits) < 64 ? u64(a) << bits : 0; }

__device__ inline i64 shift_right(i64 a, i64 bits) { return a >> (u64(bits) < 64 ? bits : 63); }

// Rounds toward zero and saturates. NaN gives zero.
__device__ inline i64 to_integer(float x, i64 low, i64 high) {
  return x != x ? 0 : min(max(__float2ll_rz(x), low), high);
}

// `id`, or -1 if it is out of range.
__device__ inline i64 checked_id(i64 id, i64 size) { return u64(id) < u64(size) ? id : -1; }
