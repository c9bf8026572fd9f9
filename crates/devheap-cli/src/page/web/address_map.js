// Every block as a rectangle of addresses and time.
//
// It first finds which block each pixel shows. Colours, edges and hover all come from that, and a frame costs one
// pass over the blocks and a few over the pixels, however many blocks there are.

/** An item is a block, with its `index`. */
class AddressMap extends Chart {
  hasRows = true;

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

  /** @param {number} offset */
  y(offset) {
    return this.height * (1 - this.vertical.shareOf(offset));
  }

  paint() {
    const { pen, vertical, rank } = this;
    const y = (offset) => this.y(offset);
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
   * @param {number} x
   * @param {number} y
   * @param {number} reach
   */
  itemAt(x, y, reach) {
    const { owners, width, height } = this.grid;
    const [column, row] = [(x / this.width) * width, (y / this.height) * height].map(Math.floor);
    const most = Math.round(reach * devicePixelRatio);
    let [nearest, distance] = [-1, Infinity];
    for (let c = Math.max(0, column - most); c <= Math.min(width - 1, column + most); c++) {
      for (let r = Math.max(0, row - most); r <= Math.min(height - 1, row + most); r++) {
        const [block, away] = [owners[(c + 1) * height - 1 - r], Math.hypot(c - column, r - row)];
        if (block >= 0 && away < distance) [nearest, distance] = [block, away];
      }
    }
    return this.item(nearest, this.time.valueAt(x / this.width), this.vertical.valueAt(1 - y / this.height));
  }

  /**
   * A block, with its point that is nearest to a time and an offset. Undefined for index -1.
   * @param {number} index
   * @param {number} time
   * @param {number} offset
   */
  item(index, time, offset = this.vertical.middle) {
    if (index < 0) return undefined;
    const { start, end, low, high } = this.extent(index);
    return { index, at: [clamp(time, start + 0.5, end - 0.5), clamp(offset, low + 0.5, high - 0.5)] };
  }

  /** @param {number} index */
  extent(index) {
    const { blocks, addresses, replayed_rows } = this.rank;
    const [start, low] = [blocks.start[index], addresses.offset[index]];
    return { start, end: Math.min(blocks.end[index], replayed_rows), low, high: low + blocks.size[index] };
  }

  /**
   * The newest block that is live then and in view, which at the peak is the one that made it. Or else any.
   * @param {number} time
   */
  itemNear(time) {
    const { vertical, rank } = this;
    const { blocks, addresses } = rank;
    const isShown = (offset, i) =>
      blocks.size[i] > 0 && offset < vertical.to && offset + blocks.size[i] > vertical.from;
    const preferences = [
      (offset, i) => blocks.start[i] <= time && time < blocks.end[i] && isShown(offset, i),
      (offset, i) => blocks.start[i] < this.time.to && blocks.end[i] > this.time.from && isShown(offset, i),
      (_, i) => blocks.size[i] > 0,
    ];
    const found = preferences.map((isWanted) => addresses.offset.findLastIndex(isWanted));
    return this.item(found.find((index) => index >= 0) ?? -1, time);
  }

  /**
   * Across, the blocks come in the order of their allocation. Up and down, they are those live at the same time.
   * @param {Item & {index: number}} item
   * @param {number} across
   * @param {number} up
   */
  neighbour({ index, at: [time] }, across, up) {
    const [{ start, end, size: sizes }, { offset }] = [this.rank.blocks, this.rank.addresses];
    if (across) {
      let next = index + across;
      while (sizes[next] === 0) next += across;
      return next < offset.length ? this.item(next, start[next]) : undefined;
    }
    let [nearest, distance] = [-1, Infinity];
    for (let i = 0; i < offset.length && start[i] <= time; i++) {
      const away = (offset[i] - offset[index]) * up;
      if (time < end[i] && sizes[i] > 0 && away > 0 && away < distance) [nearest, distance] = [i, away];
    }
    return this.item(nearest, time);
  }

  /**
   * @param {{index: number}} item
   * @returns {Box}
   */
  box({ index }) {
    const { start, end, low, high } = this.extent(index);
    return [this.x(start), this.y(high), this.x(end) - this.x(start), this.y(low) - this.y(high)];
  }

  /**
   * @param {{index: number}} item
   * @returns {Tip}
   */
  describe({ index: i }) {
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
