"""A bidirectional LSTM over packed sequences. A side stream fetches the next batch during each step."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

FEATURES, TAGS = 256, 40


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(FEATURES, 512, num_layers=3, dropout=0.2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(1024, TAGS)

    def forward(self, frames, lengths):
        packed = pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])


def collate(examples):
    frames, tags = zip(*examples, strict=True)
    return pad_sequence(frames, True), pad_sequence(tags, True, -100), torch.tensor([len(each) for each in tags])


def prefetched(loader):
    side, ready = torch.cuda.Stream(), None
    for frames, tags, lengths in loader:
        with torch.cuda.stream(side):
            coming = frames.cuda(non_blocking=True), tags.cuda(non_blocking=True), lengths
        if ready:
            yield ready
        torch.cuda.current_stream().wait_stream(side)
        for tensor in coming[:2]:
            tensor.record_stream(torch.cuda.current_stream())
        ready = coming
    yield ready


data = [(torch.randn(length, FEATURES), torch.randint(TAGS, (length,))) for length in [*range(200, 392)] * 2]
loader = DataLoader(
    data, 48, shuffle=True, collate_fn=collate, num_workers=2, pin_memory=True, multiprocessing_context="fork"
)
model = Tagger().cuda()
optimizer = torch.optim.Adam(model.parameters())
for _ in range(100):
    for frames, tags, lengths in prefetched(loader):
        logits = model(frames, lengths)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tags)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item(), (logits.argmax(-1) == tags).sum().item() / lengths.sum().item())
