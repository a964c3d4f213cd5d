import js from "@eslint/js";

// Text from a guest must stay text, so nothing may parse a string as markup.
const markup = ["innerHTML", "outerHTML", "insertAdjacentHTML", "write"];

export default [
  js.configs.recommended,
  {
    rules: {
      eqeqeq: "error",
      "no-eval": "error",
      "no-restricted-properties": ["error", ...markup.map((property) => ({ property }))],
      // tsc knows the browser's names.
      "no-undef": "off",
    },
  },
];
