// A resnet or a cnn that was trained on pictures, or one of timm's ResNets.
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/config.h"
#include "apps/data/pictures/dataset.h"
#include "apps/models/resnet/weights.h"
#include "apps/models/trained.h"

namespace lockstep::apps {
namespace {

SavedModel load_for_pictures(const std::filesystem::path& folder, const pictures::Config& config) {
  if (config.architecture == "cnn") return load_model(folder);
  const ResNetWeights weights(folder);
  SavedModel saved{weights.spec(), nullptr};
  saved.spec.input = {3, config.preprocessing.size, config.preprocessing.size};
  if (saved.spec.outputs == 0)
    refuse("{} has no head. Train one with `lockstep train resnet --init`", folder.string());
  saved.model = make_model(saved.spec);
  weights.load_into(*saved.model);
  return saved;
}

class TrainedOnPictures final : public TrainedModel {
 public:
  explicit TrainedOnPictures(const std::filesystem::path& folder)
      : config_(pictures::Config::in_folder(folder).value()),
        saved_(load_for_pictures(folder, config_)) {
    const int64_t size = config_.preprocessing.size, classes = saved_.spec.outputs;
    if (saved_.spec.input != Shape{3, size, size} ||
        (!config_.classes.empty() && std::ssize(config_.classes) != classes)) {
      refuse("{} does not belong to the model beside it, {}",
             (folder / pictures::Config::kFileName).string(), describe(saved_.spec));
    }
    target.name = "class";
    target.type = table::Column::Type::category;
    target.categories = config_.classes;
    while (std::ssize(target.categories) < classes)
      target.categories.push_back(std::to_string(target.categories.size()));
  }

  nn::Module& module() override { return *saved_.model; }
  Tensor forward(const Tensor& x) override { return (*saved_.model)(x); }

  Inputs read(const std::filesystem::path& data, const ReadOptions& options) const override {
    if (options != ReadOptions{})
      refuse("--keep, --decimal and --encoding are for tables, but the model takes pictures");
    if (!std::filesystem::is_directory(data)) require_picture(data);
    const auto rows = std::make_shared<pictures::PictureDataset>(pictures::list_pictures(data),
                                                                 config_.preprocessing);
    return {rows, {"file"}, [rows](int64_t row, size_t) {
              return (rows->listing().root / rows->listing().files[row].name).generic_string();
            }};
  }

 private:
  static void require_picture(const std::filesystem::path& file) {
    try {
      pictures::decode(pictures::read_picture_file(file));
    } catch (const InputError& error) {
      refuse("the model takes pictures, but cannot use {}: {}", pictures::shown_path(file),
             error.what());
    }
  }

  const pictures::Config config_;
  const SavedModel saved_;
};

}  // namespace

std::unique_ptr<TrainedModel> load_picture_model(const std::filesystem::path& folder) {
  return std::make_unique<TrainedOnPictures>(folder);
}

}  // namespace lockstep::apps
