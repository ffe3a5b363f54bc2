// Reads raw BGR frames from standard input, and prints a line of JSON with the detections in each.
// The bundle is exported with --frame and --top-k, so that only NMS is left to do here. docs/cpp.md has the commands.
#include <algorithm>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>

#include "model.h"

using nlohmann::json;

// One row of the model's output. Its corners are in the pixels that the network reads.
struct Row {
    float x1, y1, x2, y2, score, label;

    float area() const { return (x2 - x1) * (y2 - y1); }
};

constexpr size_t kRowWidth = sizeof(Row) / sizeof(float);
constexpr float kNmsIou = 0.7f;

float iou(const Row& a, const Row& b) {
    float width = std::max(std::min(a.x2, b.x2) - std::max(a.x1, b.x1), 0.0f);
    float height = std::max(std::min(a.y2, b.y2) - std::max(a.y1, b.y1), 0.0f);
    return width * height / (a.area() + b.area() - width * height);
}

// Applies greedy non-maximum suppression within each class. The rows come best first.
std::vector<Row> suppress(const float* values, size_t row_count, float conf) {
    std::vector<Row> kept;
    for (const float* v = values; v < values + row_count * kRowWidth; v += kRowWidth) {
        Row row{v[0], v[1], v[2], v[3], v[4], v[5]};
        auto covers = [&](const Row& better) { return better.label == row.label && iou(better, row) > kNmsIou; };
        if (row.score > conf && std::none_of(kept.begin(), kept.end(), covers)) kept.push_back(row);
    }
    return kept;
}

// Maps a coordinate from the network's pixels to the frame's. The frame lies at `start`, and takes up `length`.
float in_frame(float value, float start, float length, float frame_length) {
    return std::clamp((value - start) * frame_length / length, 0.0f, frame_length);
}

json describe(const Row& row, const json& signature, const TensorSpec& input) {
    const json& frame = signature.at("frame");
    auto x = [&](float value) { return in_frame(value, frame.at("left"), frame.at("width"), input.shape[2]); };
    auto y = [&](float value) { return in_frame(value, frame.at("top"), frame.at("height"), input.shape[1]); };
    size_t label = row.label;
    return {
        {"class", label},
        {"name", signature.at("names").at(label)},
        {"score", row.score},
        {"box", {x(row.x1), y(row.y1), x(row.x2), y(row.y2)}},
    };
}

TensorSpec spec_of(const json& description) { return {description.at("name"), description.at("shape")}; }

void detect(const std::filesystem::path& bundle) {
    std::ifstream file(bundle / "manifest.json");
    if (!file) throw std::runtime_error(bundle.string() + " is not a bundle: it has no manifest.json.");
    const json manifest = json::parse(file);
    const json& signature = manifest.at("signature");
    const TensorSpec input = spec_of(signature.at("inputs").at(0));
    const TensorSpec output = spec_of(signature.at("outputs").at(0));
    bool has_work_in_graph = !signature.value("frame", json()).is_null() && !signature.value("top_k", json()).is_null();
    if (signature.at("task") != "detect" || !has_work_in_graph || input.shape[0] != 1) {
        throw std::runtime_error("Export a detector with --frame and --top-k, and with a batch of one.");
    }

    std::unique_ptr<Model> model = load_model(bundle, input, output);
    while (size_t bytes = std::fread(model->input(), 1, input.count(), stdin)) {
        if (bytes < input.count()) throw std::runtime_error("The input ends within a frame. Check the frames' size.");
        json detections = json::array();
        for (const Row& row : suppress(model->run(), output.shape[1], manifest.at("conf"))) {
            detections.push_back(describe(row, signature, input));
        }
        std::cout << json{{"detections", detections}} << std::endl;
    }
}

int main(int argc, char** argv) try {
    if (argc != 2) throw std::runtime_error("Usage: detect BUNDLE < frames.bgr");
    detect(argv[1]);
} catch (const std::exception& error) {
    std::cerr << error.what() << std::endl;
    return 2;
}
