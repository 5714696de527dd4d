"""The class of the model in storage/model-v1.sentei. It must stay as it is, since users' classes do."""

import torch
import torch.nn.functional as F
from torch import nn


class Saved(nn.Module):
    def __init__(self, classes=3, stride=1):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, stride, padding=1), nn.BatchNorm1d(4)
        self.depthwise = nn.Conv1d(4, 4, 1, groups=4)
        self.lstm = nn.LSTM(4, 4, 2, batch_first=True)
        self.widen, self.attention = nn.Linear(4, 4), nn.MultiheadAttention(4, 2, batch_first=True)
        self.first, self.second, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.Sigmoid()
        self.second.weight = self.first.weight
        self.out = nn.Linear(4, classes)

    def forward(self, x):
        x = self.depthwise(self.norm(F.relu(self.conv(x)))).transpose(1, 2)
        state = torch.zeros(2, len(x), 4)
        x = self.widen(self.lstm(x, (state, state))[0])
        x = self.attention(x, x, x)[0].mean(1)
        return self.out(self.act(self.second(self.first(x))))
