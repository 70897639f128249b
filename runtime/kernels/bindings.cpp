// The Python module. _kernels.pyi beside it documents the interface.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>

#include "dispatch.h"
#include "model.h"
#include "packing.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace foredraft;

namespace {

template <class T, int kDimensions = 1>
using Array = nb::ndarray<T, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;
using Vector = std::optional<Array<const float>>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> copy_of(const Vector& array) {
  return array ? std::vector<float>(array->data(), array->data() + array->size()) : std::vector<float>();
}

// Keeps the weights alive for as long as operations point into them.
template <class Base>
struct Bound : Base {
  using Base::Base;
  std::vector<Array<const uint8_t>> weights;

  Matrix bind(Matrix matrix, const Array<const uint8_t>& data) {
    require(data.size() == matrix_bytes(matrix), "a matrix's data has the wrong size");
    weights.push_back(data);
    matrix.data = data.data();
    return matrix;
  }
};

using BoundModel = Bound<Model>;
using BoundAdapter = Bound<Adapter>;
using SegmentFields = std::tuple<std::vector<int>, int, std::vector<int>, std::vector<int>, int>;

float widen(float value) { return value; }
float widen(uint16_t bf16) {
  uint32_t bits = uint32_t(bf16) << 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

struct Packer {
  const Kernels& kernels;
  std::shared_ptr<Pool> pool;

  template <class T>
  bool pack(const Matrix& m, Array<const T, 2>& rows, Array<const float>& factors, Array<uint8_t>& packed) {
    require(rows.shape(0) == size_t(m.outputs) && rows.shape(1) == size_t(m.inputs) &&
                factors.size() == size_t(m.inputs) && packed.size() == matrix_bytes(m),
            "the arrays do not fit the matrix");
    std::vector<std::vector<float>> scratch(pool->size(), std::vector<float>(m.padded_inputs));
    std::atomic<bool> is_finite{true};
    auto turn = pool->acquire();
    pool->run(count_of(m.outputs, kPanelOutputs), [&](int panel, int thread) {
      float* weights = scratch[thread].data();
      const float* factor = factors.data();
      for (int column = 0; column < kPanelOutputs; column++) {
        int output = panel * kPanelOutputs + column, count = output < m.outputs ? m.inputs : 0;
        const T* row = rows.data() + size_t(output) * count;
        for (int i = 0; i < count; i++) weights[i] = widen(row[i]) * factor[i];
        std::fill(weights + count, weights + m.padded_inputs, 0.0f);
        if (!pack_output(kernels, m, weights, packed.data() + panel * m.panel_bytes, column))
          is_finite = false;
      }
    });
    return is_finite;
  }
};

void bind_weights(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("bf16", Format::bf16)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("uniform_int4", Format::uniform_int4);

  nb::class_<Matrix>(module, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Format format, int outputs, int inputs, int group, int rotation,
             const std::vector<int>& exact) {
            new (self) Matrix(describe_matrix(format, outputs, inputs, group, rotation, exact));
          },
          "format"_a, "outputs"_a, "inputs"_a, "group"_a, "rotation"_a, "exact"_a = std::vector<int>())
      .def_prop_ro("num_bytes", matrix_bytes);

  nb::class_<BoundAdapter>(module, "Adapter")
      .def(nb::init<>())
      .def("add", [](BoundAdapter& self, int product, Matrix down, Array<const uint8_t> down_data, Matrix up,
                     Array<const uint8_t> up_data, Vector input_scale) {
        self.add(product, {self.bind(down, down_data), self.bind(up, up_data), copy_of(input_scale)});
      });

  nb::class_<Packer>(module, "Packer")
      .def("__init__",
           [](Packer* self, const std::string& isa, int num_threads) {
             new (self) Packer{kernels_named(isa), Pool::shared(num_threads)};
           })
      .def("pack", &Packer::pack<uint16_t>, "matrix"_a, "rows"_a.noconvert(), "factors"_a,
           "packed"_a.noconvert(), WithoutGil())
      .def("pack", &Packer::pack<float>, "matrix"_a, "rows"_a.noconvert(), "factors"_a,
           "packed"_a.noconvert(), WithoutGil());

  module.def(
      "read",
      [](Array<const uint8_t>& data, int num_threads) {
        const Kernels& kernels = *supported_kernels().front();
        auto pool = Pool::shared(num_threads);
        auto turn = pool->acquire();
        size_t share = data.size() / num_threads / 64 * 64;
        pool->run(num_threads, [&](int item, int) { kernels.read(data.data() + item * share, share); });
      },
      WithoutGil());

  module.def("allocate", [](size_t size) {
    auto* region = new Region(size);
    nb::capsule owner(region, [](void* erased) noexcept { delete static_cast<Region*>(erased); });
    return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(region->data(), {size}, owner);
  });
}

void bind_description(nb::class_<BoundModel>& model) {
  model.def(
      "__init__",
      [](BoundModel* self, const std::string& isa, int num_threads, int vocab_size, int num_layers,
         int num_heads, int num_kv_heads, int head_size, Vector frequencies, bool is_8bit) {
        new (self) BoundModel(
            kernels_named(isa), num_threads,
            {vocab_size, num_layers, num_heads, num_kv_heads, head_size, copy_of(frequencies), is_8bit});
      },
      "isa"_a, "num_threads"_a, "vocab_size"_a, "num_layers"_a, "num_heads"_a, "num_kv_heads"_a,
      "head_size"_a, "frequencies"_a, "is_8bit"_a);
  model.def("add_buffer", [](BoundModel& self, int width) { return self.add_buffer(width); });
  model.def("add_embed",
            [](BoundModel& self, int target, Matrix matrix, Array<const uint8_t> data, Vector scale) {
              self.add(EmbedOp{target, self.bind(matrix, data), copy_of(scale)});
            });
  model.def(
      "add_product",
      [](BoundModel& self, int source, int target, Matrix matrix, Array<const uint8_t> data,
         Vector input_scale, Vector bias, std::optional<float> norm_epsilon, Output output) {
        return self.add(ProductOp{source, target, self.bind(matrix, data), copy_of(input_scale),
                                  copy_of(bias), norm_epsilon.value_or(-1), output});
      },
      "source"_a, "target"_a, "matrix"_a, "data"_a, "input_scale"_a, "bias"_a.none(), "norm_epsilon"_a.none(),
      "output"_a);
  model.def(
      "add_attention",
      [](BoundModel& self, int source, int target, int layer, int window, Vector query_norm, Vector key_norm,
         float norm_epsilon) {
        self.add(
            AttentionOp{source, target, layer, window, copy_of(query_norm), copy_of(key_norm), norm_epsilon});
      },
      "source"_a, "target"_a, "layer"_a, "window"_a, "query_norm"_a.none(), "key_norm"_a.none(),
      "norm_epsilon"_a);
  model.def("add_select",
            [](BoundModel& self, std::vector<int> buffers) { self.add(SelectOp{std::move(buffers)}); });
}

void bind_running(nb::class_<BoundModel>& model) {
  model.def_prop_ro("block_bytes", [](const BoundModel& self) { return self.block_bytes(); });
  model.def("allocate_cache", &Model::allocate_cache, WithoutGil());
  model.def("move_slots", &Model::move_slots, WithoutGil());
  model.def(
      "read_block",
      [](BoundModel& self, int block, Array<uint8_t>& to) { self.read_block(block, to.data(), to.size()); },
      "block"_a, "to"_a.noconvert(), WithoutGil());
  model.def(
      "write_block",
      [](BoundModel& self, int block, Array<const uint8_t>& from) {
        self.write_block(block, from.data(), from.size());
      },
      WithoutGil());
  model.def(
      "forward",
      [](BoundModel& self, std::vector<SegmentFields> fields, Array<float, 2>& logits,
         std::vector<std::optional<BoundAdapter*>> adapters) {
        require(adapters.empty() || adapters.size() == fields.size(),
                "each segment needs an adapter, or None");
        adapters.resize(fields.size());
        std::vector<Segment> segments;
        for (auto& [token_ids, start, block_table, parents, num_logits] : fields)
          segments.push_back({std::move(token_ids), std::move(block_table), std::move(parents), start,
                              num_logits, adapters[segments.size()].value_or(nullptr)});
        self.forward(segments, logits.data(), logits.shape(0), logits.shape(1));
      },
      "segments"_a, "logits"_a.noconvert(), "adapters"_a = nb::list(), WithoutGil());
  model.def(
      "top_candidates",
      [](BoundModel& self, Array<const float, 2>& logits, Array<int32_t, 2>& ids,
         Array<float, 2>& probabilities) {
        require(ids.shape(0) == logits.shape(0) && probabilities.shape(0) == ids.shape(0) &&
                    probabilities.shape(1) == ids.shape(1),
                "the arrays' shapes differ");
        self.top_candidates(logits.data(), int(logits.shape(0)), int(logits.shape(1)), int(ids.shape(1)),
                            ids.data(), probabilities.data());
      },
      "logits"_a, "ids"_a.noconvert(), "probabilities"_a.noconvert(), WithoutGil());
}

}  // namespace

NB_MODULE(_kernels, module) {
  // An engine that is still open when Python exits is not a leak worth a warning.
  nb::set_leak_warnings(false);
  module.attr("LOGITS") = kLogits;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  nb::enum_<Output>(module, "Output")
      .value("store", Output::store)
      .value("add", Output::add)
      .value("swiglu", Output::swiglu);
  bind_weights(module);
  nb::class_<BoundModel> model(module, "Model");
  bind_description(model);
  bind_running(model);
}
