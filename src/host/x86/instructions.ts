// The instructions that our kernels use, in the notation of Intel's manual.

/**
 * One encoding of an instruction.
 *
 * `operands` has a letter for each: `r` a register in ModRM.reg, `m` a register or memory in ModRM.rm, `v` a
 * register in VEX.vvvv, `o` a register added to the opcode, `b`, `d` and `q` an immediate of 1, 4 or 8 bytes,
 * and `j` a label.
 *
 * `encoding` is the opcode bytes in hex. `V` starts a VEX form, which becomes EVEX for a zmm register. `/n` puts
 * a digit in ModRM.reg, and `W` marks the forms whose EVEX encoding sets W for 64-bit lanes.
 */
export type Form = readonly [operands: string, encoding: string];

const arithmetic = (opcode: string, digit: number): Form[] => [
  ["rm", opcode],
  ["md", `81 /${digit}`],
];
const binary = (encoding: string): Form[] => [["rvm", `V ${encoding}`]];
const unary = (encoding: string): Form[] => [["rm", `V ${encoding}`]];
const shift = (encoding: string): Form[] => [["vmb", `V 66 0F ${encoding}`]];
const move = (load: string, store: string): Form[] => [
  ["rm", load],
  ["mr", store],
];

export const INSTRUCTIONS = {
  mov: [...move("8B", "89"), ["md", "C7 /0"], ["oq", "B8"]],
  movzxb: [["rm", "0F B6"]],
  movzxw: [["rm", "0F B7"]],
  movsxd: [["rm", "63"]],
  cmovl: [["rm", "0F 4C"]],
  cmovg: [["rm", "0F 4F"]],
  lea: [["rm", "8D"]],
  add: arithmetic("03", 0),
  sub: arithmetic("2B", 5),
  and: arithmetic("23", 4),
  or: arithmetic("0B", 1),
  xor: arithmetic("33", 6),
  cmp: arithmetic("3B", 7),
  shl: [["mb", "C1 /4"]],
  sar: [["mb", "C1 /7"]],
  imul: [["rm", "0F AF"]],
  div: [["m", "F7 /6"]],
  idiv: [["m", "F7 /7"]],
  cdq: [["", "99"]],
  cqo: [["", "48 99"]],

  jmp: [["j", "E9"]],
  jb: [["j", "0F 82"]],
  je: [["j", "0F 84"]],
  jne: [["j", "0F 85"]],
  jl: [["j", "0F 8C"]],
  jge: [["j", "0F 8D"]],
  jle: [["j", "0F 8E"]],
  jg: [["j", "0F 8F"]],
  ja: [["j", "0F 87"]],
  call: [
    ["j", "E8"],
    ["m", "FF /2"],
  ],
  syscall: [["", "0F 05"]],
  ret: [["", "C3"]],

  cpuid: [["", "0F A2"]],
  rdtsc: [["", "0F 31"]],
  xgetbv: [["", "0F 01 D0"]],
  pause: [["", "F3 90"]],
  sfence: [["", "0F AE F8"]],
  prefetcht0: [["m", "0F 18 /1"]],
  prefetchw: [["m", "0F 0D /1"]],
  vzeroupper: [["", "C5 F8 77"]],

  vmovups: move("V 0F 10", "V 0F 11"),
  vmovntps: [["mr", "V 0F 2B"]],
  vmovd: move("V 66 0F 6E", "V 66 0F 7E"),
  vmovq: [["rm", "V 66 0F 6E"]],
  vmovsd: move("V F2 0F 10", "V F2 0F 11"),
  vpextrb: [["mrb", "V 66 0F 3A 14"]],
  vpextrw: [["mrb", "V 66 0F 3A 15"]],
  vpbroadcastd: unary("66 0F 38 58"),
  vpbroadcastq: unary("66 0F 38 59 W"),
  vextracti128: [["mrb", "V 66 0F 3A 39"]],
  vpmovzxbw: unary("66 0F 38 30"),
  vpmovzxwd: unary("66 0F 38 33"),
  vpmovdw: [["mr", "V F3 0F 38 33"]],
  vpmovdb: [["mr", "V F3 0F 38 31"]],
  vpackuswb: binary("66 0F 67"),
  vpackusdw: binary("66 0F 38 2B"),

  vandps: binary("0F 54"),
  vandnps: binary("0F 55"),
  vorps: binary("0F 56"),
  vxorps: binary("0F 57"),
  vptest: unary("66 0F 38 17"),
  kortestw: unary("0F 98"),
  vblendmps: binary("66 0F 38 65"),
  vblendmpd: binary("66 0F 38 65 W"),

  vaddps: binary("0F 58"),
  vaddpd: binary("66 0F 58 W"),
  vsubps: binary("0F 5C"),
  vsubpd: binary("66 0F 5C W"),
  vmulps: binary("0F 59"),
  vmulpd: binary("66 0F 59 W"),
  vminps: binary("0F 5D"),
  vminpd: binary("66 0F 5D W"),
  vdivps: binary("0F 5E"),
  vdivpd: binary("66 0F 5E W"),
  vcmpps: [["rvmb", "V 0F C2"]],
  vcmppd: [["rvmb", "V 66 0F C2 W"]],
  vcvtdq2ps: unary("0F 5B"),
  vcvtdq2pd: unary("F3 0F E6"),
  vcvttps2dq: unary("F3 0F 5B"),
  vcvtsi2sd: binary("F2 0F 2A"),
  vcvttsd2si: unary("F2 0F 2C"),
  vcvtph2ps: unary("66 0F 38 13"),
  vcvtps2ph: [["mrb", "V 66 0F 3A 1D"]],

  vpaddb: binary("66 0F FC"),
  vpaddw: binary("66 0F FD"),
  vpaddd: binary("66 0F FE"),
  vpaddq: binary("66 0F D4 W"),
  vpsubd: binary("66 0F FA"),
  vpmullw: binary("66 0F D5"),
  vpmulld: binary("66 0F 38 40"),
  vpmuludq: binary("66 0F F4 W"),
  vpminsb: binary("66 0F 38 38"),
  vpminsw: binary("66 0F EA"),
  vpminsd: binary("66 0F 38 39"),
  vpminsq: binary("66 0F 38 39 W"),
  vpmaxsd: binary("66 0F 38 3D"),
  vpcmpgtq: binary("66 0F 38 37"),
  vpsrlw: shift("71 /2"),
  vpsraw: shift("71 /4"),
  vpsllw: shift("71 /6"),
  vpsrld: shift("72 /2"),
  vpsrad: shift("72 /4"),
  vpslld: shift("72 /6"),
  vpsrlq: shift("73 /2 W"),
  vpsllq: shift("73 /6 W"),
} as const satisfies Record<string, readonly Form[]>;

export type Mnemonic = keyof typeof INSTRUCTIONS;
