train: images/train
val: images/val
names:
- scratch
- pit
- rust
- crack
