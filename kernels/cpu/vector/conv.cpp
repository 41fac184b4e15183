// Convolution as a matrix product, mostly one image and group at a time. The image is unfolded into
// "columns": a row per input channel and kernel position, and a column per output pixel.
#include "lockstep/kernels/cpu/vector/tiles.h"
#include "lockstep/kernels/cpu/vector/winograd.h"

namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT {
namespace {

// The sizes of one group.
struct Group {
  explicit Group(const Conv& conv)
      : channels(conv.in_channels / conv.groups),
        filters(conv.out_channels / conv.groups),
        taps(channels * conv.y.kernel * conv.x.kernel),
        pixels(conv.y.out * conv.x.out),
        input(channels * conv.y.in * conv.x.in),
        output(filters * pixels),
        weights(filters * taps) {}
  int64_t channels, filters, taps, pixels, input, output, weights;
};

// The outputs [begin, end) at which a kernel position falls inside the image, at out * stride +
// shift.
struct Reach {
  Reach(const Axis& axis, int64_t position)
      : shift(position * axis.dilation - axis.padding),
        begin(divide_up(greater(-shift, 0), axis.stride)),
        end(lesser(divide_up(greater(axis.in - shift, 0), axis.stride), axis.out)) {}
  int64_t shift, begin, end;
};

// Calls line(offset in the columns, offset in the image, length) for each stretch that they share.
template <class Line>
LOCKSTEP_INLINE void each_line(const Conv& conv, const Group& group, const Line& line) {
  const Axis y = conv.y, x = conv.x;
  for (int64_t ky = 0; ky < y.kernel; ++ky) {
    for (int64_t kx = 0; kx < x.kernel; ++kx) {
      const Reach down(y, ky), across(x, kx);
      for (int64_t channel = 0; channel < group.channels; ++channel) {
        const int64_t tap = (channel * y.kernel + ky) * x.kernel + kx;
        for (int64_t row = down.begin; row < down.end; ++row) {
          line(tap * group.pixels + row * x.out + across.begin,
               (channel * y.in + row * y.stride + down.shift) * x.in + across.begin * x.stride +
                   across.shift,
               greater(across.end - across.begin, 0));
        }
      }
    }
  }
}

// Leaves the padding's places as they are.
void unfold_inside(const Conv& conv, const Group& group, const float* image, float* columns) {
  const int64_t stride = conv.x.stride;
  each_line(conv, group, [=](int64_t to, int64_t from, int64_t length) LOCKSTEP_LOOP {
    if (stride == 1) {
      each_vector(length, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
        lanes.set(columns + to + i, lanes.get(image + from + i));
      });
    } else {
      for (int64_t i = 0; i < length; ++i) columns[to + i] = image[from + i * stride];
    }
  });
}

void clear_padding(const Conv& conv, const Group& group, float* columns) {
  if (conv.y.padding + conv.x.padding > 0)
    memset(columns, 0, group.taps * group.pixels * sizeof(float));
}

void unfold(const Conv& conv, const Group& group, const float* image, float* columns) {
  clear_padding(conv, group, columns);
  unfold_inside(conv, group, image, columns);
}

void fold_into(const Conv& conv, const Group& group, const float* columns, float* image) {
  const int64_t stride = conv.x.stride;
  each_line(conv, group, [=](int64_t from, int64_t to, int64_t length) LOCKSTEP_LOOP {
    if (stride == 1) {
      each_vector(length, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
        put({image, true}, to + i, lanes, lanes.get(columns + from + i));
      });
    } else {
      for (int64_t i = 0; i < length; ++i) image[to + i * stride] += columns[from + i];
    }
  });
}

int64_t cost_of_item(const Conv& shape) {
  const Group group(shape);
  return group.output * group.taps / 8;
}

// Where the filters are large and the images small, as deep in a ResNet, one image makes too
// narrow a product. Several then lie side by side, as if they were one.
class SideBySide {
 public:
  static bool suits(const Conv& shape) {
    const Group group(shape);
    return shape.groups == 1 && shape.batch > 0 && group.pixels <= kWidth / 2 &&
           group.weights >= 1 << 13;
  }

  // Calls body(run) for each run of the batch's images.
  template <class Body>
  static void each_run(const Conv& shape, const Body& body) {
    const int64_t most = kWidth / Group(shape).pixels;
    for (int64_t first = 0; first < shape.batch; first += most)
      body(SideBySide(shape, first, lesser(most, shape.batch - first)));
  }

  void forward(const float* x, const float* weight, const float* bias, Activation activation,
               float* y) const {
    unfold_all(x);
    multiply_in_parallel(all_.filters, all_.pixels, all_.taps, {weight, all_.taps, 1},
                         {columns_, all_.pixels, 1}, {outputs_, all_.pixels, false});
    each_plane([&](int64_t filter, int64_t in_batch, int64_t in_run, auto lanes) LOCKSTEP_LOOP {
      const Vec value = lanes.get(outputs_ + in_run) + Vec(bias != nullptr ? bias[filter] : 0.f);
      lanes.set(y + in_batch, activation == Activation::relu ? op::Relu::value(value, 0) : value);
    });
  }

  void backward(const float* x, const float* weight, const float* dy, Output dx,
                Output dweight) const {
    each_plane([&](int64_t, int64_t in_batch, int64_t in_run, auto lanes)
                   LOCKSTEP_LOOP { lanes.set(outputs_ + in_run, lanes.get(dy + in_batch)); });
    if (dweight.data != nullptr) {
      unfold_all(x);
      multiply_in_parallel(all_.filters, all_.taps, all_.pixels, {outputs_, all_.pixels, 1},
                           {columns_, 1, all_.pixels},
                           {dweight.data, all_.taps, dweight.accumulate || first_ > 0});
    }
    if (dx.data == nullptr) return;
    multiply_in_parallel(all_.taps, all_.pixels, all_.filters, {weight, 1, all_.taps},
                         {outputs_, all_.pixels, 1}, {columns_, all_.pixels, false});
    each_row(images_, one_.taps * one_.pixels, [&](int64_t i) {
      float* image = dx.data + (first_ + i) * one_.input;
      if (!dx.accumulate) memset(image, 0, one_.input * sizeof(float));
      fold_into(shape_, all_, columns_ + i * one_.pixels, image);
    });
  }

 private:
  static constexpr int64_t kWidth = 448;

  SideBySide(const Conv& shape, int64_t first, int64_t images)
      : shape_(shape), first_(first), images_(images), one_(shape), all_(shape) {
    all_.pixels *= images;
    columns_ = scratch(Scratch::shared, (all_.taps + all_.filters) * all_.pixels);
    outputs_ = columns_ + all_.taps * all_.pixels;
  }

  static void multiply_in_parallel(int64_t rows, int64_t columns, int64_t depth, const Strided& a,
                                   const Strided& b, const Destination& c) {
    parallel_for(divide_up(rows, kTileRows), columns * depth, [&](int64_t begin, int64_t end) {
      const int64_t row = begin * kTileRows;
      multiply_in_blocks(lesser(end * kTileRows, rows) - row, columns, depth, a.from(row, 0), b,
                         c.from(row, 0));
    });
  }

  void unfold_all(const float* x) const {
    clear_padding(shape_, all_, columns_);
    each_row(images_, one_.taps * one_.pixels, [&](int64_t i) {
      unfold_inside(shape_, all_, x + (first_ + i) * one_.input, columns_ + i * one_.pixels);
    });
  }

  // Calls body(filter, place in the batch's output, place in outputs_, lanes) for each vector.
  template <class Body>
  void each_plane(const Body& body) const {
    each_row(one_.filters, all_.pixels, [&](int64_t filter) {
      for (int64_t i = 0; i < images_; ++i) {
        each_vector(one_.pixels, [&](int64_t pixel, auto lanes) LOCKSTEP_LOOP {
          body(filter, (first_ + i) * one_.output + filter * one_.pixels + pixel,
               filter * all_.pixels + i * one_.pixels + pixel, lanes);
        });
      }
    });
  }

  const Conv& shape_;
  const int64_t first_, images_;
  const Group one_;
  Group all_;                  // Its pixels are those of all the images.
  float *columns_, *outputs_;  // [taps, pixels] and [filters, pixels].
};

void conv(const Context&, const Conv& shape, const float* x, const float* weight, const float* bias,
          Activation activation, float* y) {
  if (winograd::suits(shape)) return winograd::forward(shape, x, weight, bias, activation, y);
  if (SideBySide::suits(shape)) {
    return SideBySide::each_run(
        shape, [&](const SideBySide& run) { run.forward(x, weight, bias, activation, y); });
  }
  each_row(shape.batch * shape.groups, cost_of_item(shape),
           [&](int64_t item) { direct_forward(shape, item, x, weight, bias, activation, y); });
}

// The batch is cut into a fixed number of chunks, whose sums are then added in order.
void weight_gradient(const Conv& shape, const float* x, const float* dy, Output dweight) {
  const Group group(shape);
  const int64_t chunks = lesser(shape.batch, 8), total = shape.groups * group.weights;
  float* partial = scratch(Scratch::shared, chunks * total);  // [chunk, group, tap, filter]
  each_row(chunks * shape.groups, cost_of_item(shape), [&](int64_t task) {
    const int64_t chunk = task / shape.groups;
    float* columns = scratch(Scratch::task, group.taps * group.pixels);
    for (int64_t image = chunk; image < shape.batch; image += chunks) {
      const int64_t item = image * shape.groups + task % shape.groups;
      unfold(shape, group, x + item * group.input, columns);
      multiply_in_blocks(group.taps, group.filters, group.pixels, {columns, group.pixels, 1},
                         {dy + item * group.output, 1, group.pixels},
                         {partial + task * group.weights, group.filters, image > chunk});
    }
  });
  each_row(shape.out_channels, chunks * group.taps, [&](int64_t filter) {
    const int64_t first = filter / group.filters * group.weights + filter % group.filters;
    for (int64_t tap = 0; tap < group.taps; ++tap) {
      float& out = dweight.data[filter * group.taps + tap];
      float sum = dweight.accumulate ? out : 0;
      for (int64_t chunk = 0; chunk < chunks; ++chunk)
        sum += partial[chunk * total + first + tap * group.filters];
      out = sum;
    }
  });
}

void bias_gradient(const Conv& shape, const float* dy, Output dbias) {
  const int64_t pixels = shape.y.out * shape.x.out;
  each_row(shape.out_channels, shape.batch * pixels, [&](int64_t filter) {
    double sum = dbias.accumulate ? dbias.data[filter] : 0;
    for (int64_t image = 0; image < shape.batch; ++image) {
      const float* plane = dy + (image * shape.out_channels + filter) * pixels;
      sum += sum_over(pixels,
                      [&](int64_t i, auto lanes) LOCKSTEP_LOOP { return lanes.get(plane + i); });
    }
    dbias.data[filter] = static_cast<float>(sum);
  });
}

void conv_backward(const Context&, const Conv& shape, const float* x, const float* weight,
                   const float* dy, Output dx, Output dweight, Output dbias) {
  if (dbias.data != nullptr) bias_gradient(shape, dy, dbias);
  if (winograd::suits(shape)) return winograd::backward(shape, x, weight, dy, dx, dweight);
  if (SideBySide::suits(shape)) {
    return SideBySide::each_run(
        shape, [&](const SideBySide& run) { run.backward(x, weight, dy, dx, dweight); });
  }
  if (dweight.data != nullptr) weight_gradient(shape, x, dy, dweight);
  if (dx.data == nullptr) return;
  each_row(shape.batch * shape.groups, cost_of_item(shape),
           [&](int64_t item) { direct_input_gradient(shape, item, weight, dy, dx); });
}

}  // namespace

void direct_forward(const Conv& shape, int64_t item, const float* x, const float* weight,
                    const float* bias, Activation activation, float* y) {
  const Group group(shape);
  const int64_t first_filter = item % shape.groups * group.filters;
  float* columns = scratch(Scratch::task, group.taps * group.pixels);
  float* out = y + item * group.output;
  unfold(shape, group, x + item * group.input, columns);
  multiply_in_blocks(group.filters, group.pixels, group.taps,
                     {weight + first_filter * group.taps, group.taps, 1},
                     {columns, group.pixels, 1}, {out, group.pixels, false});
  for (int64_t filter = 0; filter < group.filters; ++filter, out += group.pixels) {
    const Vec shift(bias != nullptr ? bias[first_filter + filter] : 0.f);
    each_vector(group.pixels, [&](int64_t i, auto lanes) LOCKSTEP_LOOP {
      const Vec value = lanes.get(out + i) + shift;
      lanes.set(out + i, activation == Activation::relu ? op::Relu::value(value, 0) : value);
    });
  }
}

void direct_input_gradient(const Conv& shape, int64_t item, const float* weight, const float* dy,
                           Output dx) {
  const Group group(shape);
  float* columns = scratch(Scratch::task, group.taps * group.pixels);
  float* image = dx.data + item * group.input;
  multiply_in_blocks(group.taps, group.pixels, group.filters,
                     {weight + item % shape.groups * group.weights, 1, group.taps},
                     {dy + item * group.output, group.pixels, 1}, {columns, group.pixels, false});
  if (!dx.accumulate) memset(image, 0, group.input * sizeof(float));
  fold_into(shape, group, columns, image);
}

void add_conv_kernels(Table& table) {
  table.conv = conv;
  table.conv_backward = conv_backward;
}

}  // namespace lockstep::kernels::cpu::LOCKSTEP_VARIANT
