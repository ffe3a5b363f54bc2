// Runs a bundle's model.onnx on ONNX Runtime's CPU. Export the bundle with --target onnxruntime.
#include <onnxruntime_cxx_api.h>

#include "model.h"

namespace {

class OnnxRuntimeModel : public Model {
public:
    OnnxRuntimeModel(const std::filesystem::path& file, const TensorSpec& input, const TensorSpec& output)
        : session_(environment_, file.c_str(), Ort::SessionOptions()),
          frame_(Ort::Value::CreateTensor<uint8_t>(allocator_, input.shape.data(), input.shape.size())),
          rows_(Ort::Value::CreateTensor<float>(allocator_, output.shape.data(), output.shape.size())),
          binding_(session_) {
        binding_.BindInput(input.name.c_str(), frame_);
        binding_.BindOutput(output.name.c_str(), rows_);
    }

    uint8_t* input() override { return frame_.GetTensorMutableData<uint8_t>(); }

    const float* run() override {
        session_.Run(Ort::RunOptions(), binding_);
        return rows_.GetTensorData<float>();
    }

private:
    Ort::Env environment_{ORT_LOGGING_LEVEL_ERROR};
    Ort::AllocatorWithDefaultOptions allocator_;
    Ort::Session session_;
    Ort::Value frame_;
    Ort::Value rows_;
    Ort::IoBinding binding_;
};

}  // namespace

std::unique_ptr<Model> load_model(const std::filesystem::path& bundle, const TensorSpec& input, const TensorSpec& output) {
    return std::make_unique<OnnxRuntimeModel>(bundle / "model.onnx", input, output);
}
