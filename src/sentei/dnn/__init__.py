"""OpenCV's `cv::dnn::LSTMLayer`, on sentei's kernels."""

from sentei.dnn.lstm_layer import LSTMLayer

__all__ = ["LSTMLayer"]
