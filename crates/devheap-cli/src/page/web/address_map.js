// Every block as a rectangle of addresses and time.
//
// It first finds which block each pixel shows. Colours, edges and hover all come from that, and a frame costs one
// pass over the blocks and a few over the pixels, however many blocks there are.

class AddressMap extends Chart {
  /**
   * @param {Axis} time
   * @param {Rank} rank
   * @param {Marks[]} marks
   */
  constructor(time, rank, marks) {
    super("devheap's blocks, by address and time", time, new Axis(rank.addresses.len, 1024, roundSize));
    Object.assign(this, {
      rank,
      marks,
      shades: new Uint8Array(rank.addresses.offset.length),
      palette: ["other"],
    });
    this.canvas.classList.add("tall");
  }

  /**
   * @param {Grouping} grouping
   * @param {Group[]} groups
   */
  colorBy({ keys }, groups) {
    const colored = groups.slice(0, GROUP_COLORS);
    const shades = new Map(colored.map(({ key }, index) => [key, index + 1]));
    this.palette = ["other", ...colored.map((group) => group.color)];
    for (let i = 0; i < this.shades.length; i++) this.shades[i] = shades.get(keys[i]) ?? 0;
    this.redraw();
  }

  paint() {
    const { pen, vertical, rank } = this;
    const y = (offset) => this.height * (1 - (offset - vertical.from) / vertical.span);
    const device = (length) => Math.round(length * devicePixelRatio);
    this.findOwners(device(this.width), device(this.height));
    pen.putImageData(this.image(), device(MARGIN.left), device(MARGIN.top));
    vertical
      .ticks(this.height / 40, true)
      .forEach((tick) => this.write(vertical.label(tick), -8, y(tick), "right"));
    let last = Infinity;
    for (const offset of rank.addresses.range_offset.subarray(1)) {
      if (offset < vertical.from || offset > vertical.to || last - y(offset) < 4) continue;
      last = y(offset);
      this.fill("muted", -5, last, 5, 1);
    }
    this.mark(this.marks);
  }

  /**
   * Fills `owners`, a column at a time from the bottom, with each pixel's block or -1.
   * @param {number} width
   * @param {number} height
   */
  findOwners(width, height) {
    const { time, vertical, rank } = this;
    const [{ start, end, size: sizes }, { offset }] = [rank.blocks, rank.addresses];
    const owners = new Int32Array(width * height).fill(-1);
    const [from, to, floor, ceiling] = [
      time.from,
      Math.min(time.to, rank.replayed_rows),
      vertical.from,
      vertical.to,
    ];
    const [across, up] = [width / time.span, height / vertical.span];
    // Blocks that are thinner than a pixel still get one, until their column has been painted over a few times.
    const paintLeft = new Int32Array(width).fill(4 * height);
    for (let i = 0; i < offset.length && start[i] < to; i++) {
      if (end[i] <= from || offset[i] >= ceiling || offset[i] + sizes[i] <= floor || sizes[i] === 0) continue;
      const left = Math.min(width - 1, Math.max(0, Math.round((start[i] - from) * across)));
      const right = Math.round((Math.min(end[i], to) - from) * across);
      const bottom = Math.min(height - 1, Math.max(0, Math.round((offset[i] - floor) * up)));
      const top = Math.min(height, Math.round((offset[i] + sizes[i] - floor) * up));
      if (right > left && top > bottom) {
        for (let x = left; x < right; x++) owners.fill(i, x * height + bottom, x * height + top);
        continue;
      }
      for (let x = left; x < Math.max(right, left + 1) && paintLeft[x] > 0; x++) {
        const last = x * height + Math.max(top, bottom + 1);
        for (let pixel = x * height + bottom; pixel < last; pixel++, paintLeft[x]--) {
          if (owners[pixel] < 0) owners[pixel] = i;
        }
      }
    }
    this.grid = { owners, width, height };
  }

  /** A block's top and right edges are fainter, where it has room for them. */
  image() {
    const {
      shades,
      grid: { owners, width, height },
    } = this;
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    const channels = (hex) =>
      [1, 3, 5].reduce((sum, at, index) => sum | (parseInt(hex.slice(at, at + 2), 16) << (8 * index)), 0);
    const palette = Uint32Array.from(this.palette, (name) => channels(color(name)));
    for (let x = 0, pixel = 0; x < width; x++) {
      for (let y = height - 1; y >= 0; y--, pixel++) {
        const block = owners[pixel];
        if (block < 0) continue;
        const isTop = y > 0 && y < height - 2 && owners[pixel + 1] !== block && owners[pixel - 2] === block;
        const isRight =
          x > 1 && x < width - 1 && owners[pixel + height] !== block && owners[pixel - 2 * height] === block;
        pixels[y * width + x] = palette[shades[block]] | ((isTop || isRight ? 130 : 255) << 24);
      }
    }
    return image;
  }

  /**
   * @param {number} _time
   * @param {number} across
   * @param {number} down
   * @returns {Tip | undefined}
   */
  tipAt(_time, across, down) {
    const { owners, width, height } = this.grid;
    const i = owners[Math.floor(across * width) * height + Math.floor((1 - down) * height)];
    if (!(i >= 0)) return undefined;
    const { blocks, addresses, stacks, streams, rows } = this.rank;
    const range = lastUpTo(addresses.range_offset, addresses.offset[i]);
    const within = addresses.range_low[range] + addresses.offset[i] - addresses.range_offset[range];
    const address = (BigInt(addresses.range_high[range]) << 32n) + BigInt(within);
    return [
      `Block of ${size(blocks.size[i])}`,
      ...(stacks ? [["Source", stacks.labels[stacks.label[blocks.stack[i]]]]] : []),
      ["Address", `0x${address.toString(16)}`],
      ["Stream", streams[blocks.stream[i]]],
      ["Allocated", eventName(blocks.start[i])],
      ["Freed", blocks.end[i] < rows ? eventName(blocks.end[i]) : "Never"],
    ];
  }
}
