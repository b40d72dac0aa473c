// The instructions that our kernels use, in the notation of Arm's manual. All are in Armv8.0-A.

/**
 * One encoding of an instruction.
 *
 * `operands` has a word for each. `X` is a general register, `F` a scalar in a vector register, `V` its lanes and `E`
 * one lane, each followed by the field that takes its number: `d`, `n` or `m`. `#i` and `#j` are immediates. The rest are
 * `lsl`, `label`, three kinds of address, and keywords, which stand for themselves.
 *
 * `encoding` has the 32 bits from the highest down, as digits and as the fields that assembler.ts lists.
 */
export type Form = readonly [operands: string, encoding: string];

const threeSame = (u: 0 | 1, size: string, opcode: string): Form => [
  "Vd Vn Vm",
  `0 Q ${u} 01110 ${size} 1 Rm ${opcode} 1 Rn Rd`,
];
const twoRegisters = (q: string, size: string, opcode: string): Form => [
  "Vd Vn",
  `0 ${q} 0 01110 ${size} 10000 ${opcode} 10 Rn Rd`,
];
const shift = (u: 0 | 1, amount: string, opcode: string): Form => [
  "Vd Vn #i",
  `0 Q ${u} 011110 ${amount} ${opcode} 1 Rn Rd`,
];
const twoSources = (opcode: string): Form => ["Xd Xn Xm", `sf 0011010110 Rm ${opcode} Rn Rd`];
const branchIf = (condition: string): Form => ["label", `01010100 imm19 0 ${condition}`];
const system = (operands: string, encoding: string): Form => [operands, `1101010100 ${encoding}`];

export const INSTRUCTIONS = {
  mov: [
    ["Xd Xm", "sf 0101010 000 Rm 000000 11111 Rd"],
    ["Xd #i", "sf 10100101 00 imm16 Rd"],
    ["Xd En", "0 sf 001110000 imm5 001111 Rn Rd"],
    ["Ed Xn", "0 1 001110000 imm5 000111 Rn Rd"],
    ["Vd Vn", "0 Q 0 01110 10 1 Rn 00011 1 Rn Rd"],
  ],
  movk: [["Xd #i lsl", "sf 11100101 hw imm16 Rd"]],
  add: [
    ["Xd Xn #i", "sf 00100010 0 imm12 Rn Rd"],
    ["Xd Xn Xm", "sf 0001011 000 Rm 000000 Rn Rd"],
    ["Xd Xn Xm lsl", "sf 0001011 000 Rm imm6 Rn Rd"],
    threeSame(0, "size", "10000"),
  ],
  sub: [["Xd Xn Xm", "sf 1001011 000 Rm 000000 Rn Rd"], threeSame(1, "size", "10000")],
  subs: [["Xd Xn #i", "sf 11100010 0 imm12 Rn Rd"]],
  cmp: [["Xn Xm", "sf 1101011 000 Rm 000000 Rn 11111"]],
  mul: [["Xd Xn Xm", "sf 0011011000 Rm 011111 Rn Rd"], threeSame(0, "size", "10011")],
  udiv: [twoSources("000010")],
  sdiv: [twoSources("000011")],
  lsl: [twoSources("001000")],
  ubfx: [["Xd Xn #i #j", "sf 10100110 sf immr imms Rn Rd"]],

  b: [["label", "000101 imm26"]],
  "b.eq": [branchIf("0000")],
  "b.lo": [branchIf("0011")],
  "b.pl": [branchIf("0101")],
  "b.hi": [branchIf("1000")],
  cbnz: [["Xd label", "sf 0110101 imm19 Rd"]],
  ret: [["", "1101011 0010 11111 000000 11110 00000"]],
  svc: [["#i", "11010100 000 imm16 000 01"]],

  ldr: [
    ["Xd [Xn,#]", "1 sf 111001 01 offset Rn Rd"],
    ["Fd [Xn,#]", "size 111101 opc 1 offset Rn Rd"],
    ["Fd [Xn,Xm]", "size 111100 opc 1 1 Rm 011 S 10 Rn Rd"],
  ],
  str: [["Fd [Xn,#]", "size 111101 opc 0 offset Rn Rd"]],
  ldar: [["Xd [Xn]", "1 sf 001000 110 11111 1 11111 Rn Rd"]],
  stlr: [["Xd [Xn]", "1 sf 001000 100 11111 1 11111 Rn Rd"]],
  prfm: [
    ["pldl1keep [Xn,#]", "11 111001 10 offset Rn 00000"],
    ["pstl1keep [Xn,#]", "11 111001 10 offset Rn 10000"],
  ],

  dmb: [system("ish", "0 00 011 0011 1011 101 11111"), system("ishld", "0 00 011 0011 1001 101 11111")],
  dsb: [system("ish", "0 00 011 0011 1011 100 11111")],
  isb: [system("", "0 00 011 0011 1111 110 11111")],
  dc: [system("cvau Xd", "0 01 011 0111 1011 001 Rd")],
  ic: [system("ivau Xd", "0 01 011 0111 0101 001 Rd")],
  mrs: [
    system("Xd ctr_el0", "1 11 011 0000 0000 001 Rd"),
    system("Xd cntfrq_el0", "1 11 011 1110 0000 000 Rd"),
    system("Xd cntvct_el0", "1 11 011 1110 0000 010 Rd"),
  ],

  dup: [["Vd Xn", "0 Q 001110000 imm5 000011 Rn Rd"]],
  uxtl: [["Vd Vn", "0 0 1 011110 left 10100 1 Rn Rd"]],
  xtn: [twoRegisters("0", "size", "10010")],
  uminv: [["Fd Vn", "0 1 1 01110 size 11000 11010 10 Rn Rd"]],

  and: [threeSame(0, "00", "00011")],
  orr: [threeSame(0, "10", "00011")],
  eor: [threeSame(1, "00", "00011")],
  bit: [threeSame(1, "10", "00011")],
  bif: [threeSame(1, "11", "00011")],
  smax: [threeSame(0, "size", "01100")],
  smin: [threeSame(0, "size", "01101")],
  cmgt: [threeSame(0, "size", "00110")],
  shl: [shift(0, "left", "01010")],
  sshr: [shift(0, "right", "00000")],
  ushr: [shift(1, "right", "00000")],

  fadd: [threeSame(0, "0 sz", "11010")],
  fsub: [threeSame(0, "1 sz", "11010")],
  fmul: [threeSame(1, "0 sz", "11011")],
  fdiv: [threeSame(1, "0 sz", "11111")],
  fmin: [threeSame(0, "1 sz", "11110")],
  fcvtl: [twoRegisters("0", "00", "10111")],
  fcvtn: [twoRegisters("0", "00", "10110")],
  scvtf: [twoRegisters("Q", "0 sz", "11101")],
  fcvtzs: [twoRegisters("Q", "1 sz", "11011")],
  fcvtzu: [["Xd Fn", "sf 0011110 01 1 11 001 000000 Rn Rd"]],
  ucvtf: [["Fd Xn", "1 0011110 0 sz 1 00 011 000000 Rn Rd"]],
} as const satisfies Record<string, readonly Form[]>;

export type Mnemonic = keyof typeof INSTRUCTIONS;
