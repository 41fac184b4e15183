// A trained toy, mlp or cnn, which takes the rows of a table or of an array.

#include <optional>

#include "apps/cli/refuse.h"
#include "apps/data/arrays.h"
#include "apps/data/table/encode.h"
#include "apps/models/models.h"
#include "apps/models/trained.h"

namespace lockstep::apps {
namespace {

Shape without_ones(const Shape& shape) {
  Shape rest;
  for (int64_t size : shape)
    if (size != 1) rest.push_back(size);
  return rest;
}

// [784] and [28, 28] fit [1, 28, 28], but [32, 32, 3] does not fit [3, 32, 32].
bool fits_input(const Shape& row, const Shape& input) {
  const Shape given = without_ones(row), wanted = without_ones(input);
  return row.numel() == input.numel() && (given == wanted || given.size() < 2 || wanted.size() < 2);
}

class RowModel : public TrainedModel {
 public:
  explicit RowModel(const std::filesystem::path& folder) : saved_(load_model(folder)) {
    const ModelSpec& spec = saved_.spec;
    numbers = spec.outputs;
    const std::filesystem::path path = folder / table::Schema::kFileName;
    if (std::filesystem::exists(path)) {
      schema_ = table::Schema::from_json(map_file(path).view(), path.string());
      target = schema_->target;
      if (schema_->inputs() != spec.input.numel() || target.width() != spec.outputs ||
          target.is_category() != spec.classifies)
        refuse("{} does not belong to the model beside it, {}", path.string(), describe(spec));
      return;
    }
    target.name = "prediction";
    if (spec.classifies) target.type = table::Column::Type::category;
    for (int64_t label = 0; spec.classifies && label < spec.outputs; ++label)
      target.categories.push_back(std::to_string(label));
  }

  nn::Module& module() override { return *saved_.model; }

  Inputs read(const std::filesystem::path& data, const ReadOptions& options) const override {
    return table::telling(true, [&](table::Notices& notices) {
      return schema_ ? read_table(data, options, notices) : read_arrays(data, options, notices);
    });
  }

  Tensor forward(const Tensor& x) override {
    Shape shape = saved_.spec.input;
    shape.insert(0, x.size(0));
    return (*saved_.model)(x.reshape(shape));
  }

 private:
  Inputs read_table(const std::filesystem::path& data, const ReadOptions& options,
                    table::Notices& notices) const {
    if (holds_arrays(data))
      refuse("the model was trained on a table, but {} is not one", data.string());
    const auto cells = std::make_shared<table::Table>(
        table::open_like_training(data, *schema_, false, options.encoding, notices));
    Inputs inputs;
    std::vector<size_t> kept;
    for (const std::string& name : options.keep) {
      kept.push_back(cells->column_named(name, "--keep"));
      inputs.key_names.push_back(cells->name(kept.back()));
    }
    inputs.rows = table::encode_table(*cells, *schema_, false, options.decimal, notices);
    inputs.key = [cells, kept](int64_t row, size_t column) {
      return std::string(cells->cell(row, kept[column]));
    };
    return inputs;
  }

  Inputs read_arrays(const std::filesystem::path& data, const ReadOptions& options,
                     table::Notices& notices) const {
    const Shape& input = saved_.spec.input;
    if (!options.keep.empty())
      refuse("--keep copies columns of a table, but the model takes arrays");
    if (!options.encoding.empty()) refuse("--encoding is for tables, but the model takes arrays");
    if (input.size() == 1 && std::filesystem::is_regular_file(data) && !holds_arrays(data))
      refuse(
          "{} is not an IDX, npy or safetensors file. If the model was trained on a table, put its "
          "{} back beside model.safetensors",
          data.string(), table::Schema::kFileName);
    const Arrays arrays = open_arrays(data, nn::Split::test, notices);
    Shape row = arrays.x.values.shape();
    row.erase(0);
    if (!fits_input(row, input))
      refuse("{}: the model takes rows of shape {}, but x has the shape {}, so its rows are {}",
             data.string(), to_string(input), to_string(arrays.x.values.shape()), to_string(row));
    return {std::make_shared<nn::TensorDataset>(std::vector{arrays.x})};
  }

  SavedModel saved_;
  std::optional<table::Schema> schema_;
};

}  // namespace

std::unique_ptr<TrainedModel> load_row_model(const std::filesystem::path& folder) {
  return std::make_unique<RowModel>(folder);
}

}  // namespace lockstep::apps
