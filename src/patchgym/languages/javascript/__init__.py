"""JavaScript and TypeScript: npm or pnpm, and node's runner, mocha, jest or vitest."""
